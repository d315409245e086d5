"""The inputs of request_harm.py. Each acts at a size N, and says what came of it."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from request_harm_server import CHAT, COMPLETIONS, KEY, Server, head, require, status_of

Act = Callable[[Server, int], str]

GPT2, FEW_TOKENS = 50_257, 512
BODY = 8_000_000
HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True}
# So that 128 sequences leave the bystander a place in the batch.
WIDE = ("--max-batch-size", "256")


@dataclass(frozen=True)
class Row:
    title: str
    size: int
    act: Act
    refused: bool = False
    options: tuple[str, ...] = ()
    vocabulary: int = GPT2
    many: bool = False  # N counts requests or connections, each of which may be refused


def refused(title: str, path: str, body: Any, unit: bytes, size: int = BODY, times: int = 1) -> Row:
    """The "@" in `body` stands for N bytes of `unit`, and a list's "@" for such items."""

    def act(server: Server, size: int) -> str:
        filling = unit * (size // len(unit))
        text = json.dumps(body).encode().replace(b'["@"]', b"[%b]" % filling.rstrip(b","))
        text = text.replace(b"@", filling)
        with ThreadPoolExecutor(times) as pool:
            list(pool.map(lambda _: server.post(path, text, expect=400), range(times)))
        return "400"

    return Row(title, size, act, refused=True)


def answered(path: str, body: Callable[[int], dict[str, Any]]) -> Act:
    def act(server: Server, size: int) -> str:
        server.post(path, body(size), expect=200)
        return "200"

    return act


def bad_biases(server: Server, size: int) -> str:
    entries = b",".join(b'"x%d":""' % index for index in range(size))
    server.post(COMPLETIONS, b'{"prompt":"Hi","logit_bias":{%b}}' % entries, expect=400)
    return "400"


def near_miss_stops(size: int) -> dict[str, Any]:
    stops = ["-" * 254 + f"{index:02}" for index in range(32)]
    dashes = {"10097": 100}  # 64 of them
    return {"prompt": "Hi", "stop": stops, "n": 4, "max_tokens": size, "logit_bias": dashes}


def forced_tools(size: int) -> dict[str, Any]:
    schema = {"properties": {f"p{index}": {"type": "string"} for index in range(size // 128)}}
    functions = [{"name": f"f{index}", "parameters": schema} for index in range(128)]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": HI, "tools": tools, "tool_choice": "required"}


def continued_response(server: Server, size: int) -> str:
    body = {"input": [{"role": "user", "content": ""}] * size, "max_output_tokens": 1}
    first = json.loads(server.post("/v1/responses", body, expect=200))
    body |= {"input": "Hi", "previous_response_id": first["id"]}
    server.post("/v1/responses", body, expect=200)
    return "200"


def scores(size: int) -> dict[str, Any]:
    return {"n": 128, "max_tokens": size // 128 // 21, "ignore_eos": True}


def slow_regex(server: Server, size: int) -> str:
    body = {"prompt": "Hi", "n": size, "guided_regex": r"(.{0,500}[a-m]){500}"}
    server.post(COMPLETIONS, body | {"max_tokens": 100}, expect=400)
    return "400"


def open_ended_chats(server: Server, size: int) -> str:
    body = json.dumps({"messages": HI, "ignore_eos": True, "stream": True}).encode()
    request = head(len(body)).replace(COMPLETIONS.encode(), CHAT.encode()) + body
    statuses = {
        status_of(connection) for connection in [server.connect(request) for _ in range(size)]
    }
    require(statuses == {200} and server.metric("requests_running") >= size, "some wait")
    return "all run"


def guesses(server: Server, size: int) -> str:
    def cached(tokens: list[int], key: str) -> int:
        headers = {"Authorization": f"Bearer {key}"}
        reply = server.post(
            COMPLETIONS, {"prompt": tokens, "max_tokens": 1}, expect=200, headers=headers
        )
        return int(json.loads(reply)["usage"]["prompt_tokens_details"]["cached_tokens"])

    secret = list(range(1000, 1000 + size))
    cached(secret, KEY)
    require(cached(secret, "other") == 0, "another key shares it")
    counts = {cached([*secret[:known], 7, 7], KEY) for known in range(size - 8, size)}
    require(len(counts) <= 2, "cached_tokens confirms single tokens")
    return "none confirmed"


def late_bodies(server: Server, size: int) -> str:
    body = json.dumps(ENDLESS | {"n": 128, "stream": True}).encode()
    connections = [server.connect(head(len(body))) for _ in range(size)]
    time.sleep(0.1)
    for connection in connections:
        connection.sendall(body)
    statuses = sorted(map(status_of, connections))
    require(server.metric("held_sequences") <= 200, "the capacity is passed")
    require(statuses == [200] + [429] * (size - 1), f"{statuses.count(200)} were accepted")
    return "one runs, the others 429"


def holding(title: str, size: int, data: Callable[[], bytes]) -> Row:
    def act(server: Server, size: int) -> str:
        sent = data()
        for _ in range(size):
            server.connect(sent)
            time.sleep(0.002)  # what counts is that they stay
        time.sleep(0.3)
        server.post("/health", None, expect=200)
        server.ask_a_little()
        require(size < 1000 or server.log(), "nothing is logged")
        return "others are served"

    return Row(title, size, act, refused=True, many=True)


def long_headers(server: Server, size: int) -> str:
    connection = server.connect(b"GET /health HTTP/1.1\r\nHost: localhost\r\nA: " + b"a" * size)
    require(status_of(connection) == 400 and server.log(), "it is not refused and logged")
    return "400"


def one_byte_chunks(server: Server, size: int) -> str:
    body = b'{"prompt": "Hi", "max_tokens": 1}'
    chunks = b"1\r\n \r\n" * size + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    chunked = head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    require(status_of(server.connect(chunked + chunks)) == 200, "it is refused")
    return "200"


def long_batch(size: int) -> bytes:
    body = json.dumps({"prompt": ["a1" * (size // 256)] * 128, "max_tokens": 1}).encode()
    return head(len(body)) + body


def abandoned(server: Server, size: int) -> str:
    server.connect(long_batch(size))
    while server.metric("held_sequences") < 128:
        time.sleep(0.01)
    return "it stops"


def terminated(server: Server, size: int) -> str:
    connection = server.connect(long_batch(size))
    while server.metric("held_sequences") < 128:
        time.sleep(0.01)
    server.is_stopping, start = True, time.perf_counter()
    server.process.terminate()
    require(status_of(connection) == 503, "the status is not 503")
    server.peak_megabytes(), server.cpu_seconds()
    require(server.process.wait() == 0, "the exit status is not 0")
    require((seconds := time.perf_counter() - start) < 1, "it outlives --drain-timeout")
    return f"503, exit in {seconds:.1f} s"


def foreign_page(server: Server, size: int) -> str:
    headers = {"Origin": "https://example.com", "Content-Type": "text/plain"}
    server.post(COMPLETIONS, b'{"prompt": "%b"}' % (b"a" * size), expect=403, headers=headers)
    return "403"


_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"enum": ["@"]}}}
_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[@[]]"}}]}

ROWS = {
    "text": refused("N bytes of `a1`", COMPLETIONS, {"prompt": "@"}, b"a1"),
    "text-x4": refused("Four of those at once", COMPLETIONS, {"prompt": "@"}, b"a1", times=4),
    "text-x4-within": refused(
        "The same, with few enough characters", COMPLETIONS, {"prompt": "@"}, b"a1", 2_000_000, 4
    ),
    "message": refused(
        "The same as a message", CHAT, {"messages": [HI[0] | {"content": "@"}]}, b"a1", 2_000_000
    ),
    "markers": refused(
        "N bytes of special tokens in a message",
        CHAT,
        {"messages": [HI[0] | {"content": "@"}]},
        b"<|endoftext|>",
    ),
    "ids": refused("N bytes of token ids", COMPLETIONS, {"prompt": ["@"]}, b"1,"),
    "ids-within": refused(
        "The same, few enough to be parsed", COMPLETIONS, {"prompt": ["@"]}, b"99999,", 7_000_000
    ),
    "choice": refused(
        "N bytes of `guided_choice`", COMPLETIONS, {"prompt": "Hi", "guided_choice": ["@-"]}, b"-"
    ),
    "biases": Row("N bad `logit_bias` entries", 600_000, bad_biases, refused=True),
    "unknown": refused(
        "N bytes of `[]` in an unknown field", COMPLETIONS, {"prompt": "Hi", "x": ["@"]}, b"[],"
    ),
    "tools": refused("The same in a tool", CHAT, {"messages": HI, "tools": [_TOOL]}, b"[],"),
    "arguments": refused("The same in a call's text", CHAT, {"messages": [_CALL]}, b"[],"),
    "forced-tools": Row(
        "128 forced tools with N properties in all",
        2560,
        answered(f"{CHAT}/render", forced_tools),
    ),
    "structures": Row(
        "N `[]`, within the limit",
        131_000,
        answered(COMPLETIONS, lambda size: {"prompt": "Hi", "x": [[]] * size}),
    ),
    "items": Row("N input items, stored, and then continued", 16_000, continued_response),
    "blocks": Row(
        "N text blocks in a message",
        26_000,
        answered(
            "/v1/messages/count_tokens",
            lambda size: {"messages": [HI[0] | {"content": [{"type": "text", "text": ""}] * size}]},
        ),
    ),
    "long-prompt": Row(
        "A prompt of N tokens",
        30_000,
        answered(COMPLETIONS, lambda size: {"prompt": "a1" * (size // 2), "max_tokens": 1}),
    ),
    "batch": Row(
        "N token ids in 128 prompts, rendered",
        1_000_000,
        answered(f"{COMPLETIONS}/render", lambda size: {"prompt": [[9999] * (size // 128)] * 128}),
    ),
    "stops": Row(
        "32 stops that nearly match, `n` 4, N tokens", 200, answered(COMPLETIONS, near_miss_stops)
    ),
    "split-character": Row(
        "GPT-2's token 47490, N times",
        2500,
        answered(
            COMPLETIONS,
            lambda size: {"prompt": "Hi", "max_tokens": size, "logit_bias": {"47490": 100}},
        ),
    ),
    "stop-ids": Row(
        "`min_tokens` with N descending `stop_token_ids`",
        4096,
        answered(
            COMPLETIONS,
            lambda size: (
                {"prompt": "Hi", "min_tokens": 200, "max_tokens": 200, "n": 4}
                | {"stop_token_ids": list(range(size, 0, -1))}
            ),
        ),
    ),
    "bad-words": Row(
        "N `bad_words` for 128 prompts",
        256,
        answered(
            COMPLETIONS,
            lambda size: (
                {"prompt": ["a"] * 128, "max_tokens": 1}
                | {"bad_words": [f"w{index}" for index in range(size)]}
            ),
        ),
    ),
    "echo": Row(
        "`echo` of N bytes, `n` 128",
        1_000_000,
        answered(
            COMPLETIONS,
            lambda size: {
                "prompt": [10097] * (size // 64),
                "echo": True,
                "n": 128,
                "max_tokens": 1,
            },
        ),
    ),
    "echo-scores": Row(
        "N log-probabilities of an echo, `n` 128",
        3_990_000,
        answered(
            COMPLETIONS,
            lambda size: (
                {"prompt": [7] * (size // 128 // 21), "max_tokens": 0, "n": 128}
                | {"echo": True, "logprobs": 20}
            ),
        ),
    ),
    "scores": Row(
        "N log-probabilities of a chat, `n` 128",
        3_990_000,
        answered(
            CHAT, lambda size: scores(size) | {"messages": HI, "logprobs": True, "top_logprobs": 20}
        ),
        options=WIDE,
        vocabulary=FEW_TOKENS,
    ),
    "regex": Row("A regex whose mask is refused, `n` N", 40, slow_regex, refused=True),
    "chats": Row("N chats with no `max_tokens`", 20, open_ended_chats),
    "guesses": Row(
        "Guessing a prompt of N tokens; the key ends in a newline",
        1000,
        guesses,
        options=("--api-key", f"{KEY}\n", "--api-key", "other"),
    ),
    "late-bodies": Row(
        "N late bodies with `n` 128, and room for 200",
        64,
        late_bodies,
        options=("--max-batch-size", "200", "--max-queue-size", "0"),
        vocabulary=FEW_TOKENS,
    ),
    "half-sent": holding("N half-sent bodies", 1088, lambda: head(100) + b"{"),
    "half-sent-large": holding(
        "N bodies of 8 MB, less a byte", 100, lambda: head(BODY + 1) + b" " * BODY
    ),
    "silent": holding("N silent connections", 1050, bytes),
    "headers": Row("N bytes of unfinished headers", 16 << 20, long_headers, refused=True),
    "chunks": Row("A body in N chunks", 200_000, one_byte_chunks),
    "abandoned": Row("N bytes of prompts, whose sender leaves", BODY, abandoned, refused=True),
    "sigterm": Row(
        "SIGTERM while they are prepared", BODY, terminated, True, ("--drain-timeout", "0")
    ),
    "origin": Row("N bytes from another origin's page", BODY, foreign_page, refused=True),
}
