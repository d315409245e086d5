"""The requests of a soak, and the clients that send them and judge the replies."""

import asyncio
import json
import socket
import string
import struct

import aiohttp

PATIENCE = aiohttp.ClientTimeout(total=300)
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "ids": {"type": "array", "items": {"enum": [1, 2]}}},
    "required": ["ok", "ids"],
    "additionalProperties": False,
}


class SoakFailure(AssertionError):
    pass


def require(holds, fault):
    if not holds:
        raise SoakFailure(fault)


def make_requests(random, count, max_length):
    """Each is (path, body). Lengths are counted in characters, so no tokenizer exceeds them."""

    def text(length):
        return "".join(random.choices(string.ascii_lowercase + "    ", k=length))

    prefixes = [text(random.randint(10, max_length // 3)) for _ in range(max(2, count // 8))]
    requests = []
    for _ in range(count):
        size = random.choice([4, 20, max_length // 8])
        prompt = text(random.randint(1, size)) * random.randint(1, 2)  # a repeat invites drafts
        prompt = random.choice(["", *random.choices(prefixes, k=3)]) + prompt
        body = {
            "max_tokens": random.randint(1, random.choice([8, max_length // 3, max_length // 3]))
        }
        body |= _options(random) | {"return_token_ids": True}
        if random.random() < 0.25:
            messages = [{"role": "user", "content": prompt}]
            requests.append(("/v1/chat/completions", body | {"messages": messages}))
        else:
            requests.append(("/v1/completions", body | {"prompt": prompt}))
    return requests


def _options(random):
    sampling = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.2},
        {"temperature": 0.8, "top_k": 20, "n": 3},
        {"temperature": 1, "top_p": 0.9, "presence_penalty": 0.5},
    ]
    ending = [
        {},
        {"ignore_eos": True},
        {"stop": ["e", "zz"]},
        {"guided_json": SCHEMA},
        # More of these than the executor keeps compiled.
        {"guided_regex": f"(ab|[0-9]){{2,{random.randint(3, 200)}}}"},
        {"guided_regex": f"x{{{random.randint(3, 200)}}}"},
    ]
    return {
        "seed": random.getrandbits(32),
        "priority": random.choice([0, 0, 0, -1, 1]),
        "cache_salt": random.choice([None, None, None, "other"]),
        **random.choice(sampling),
        **random.choice(ending),
    }


async def whole(session, path, body):
    async with session.post(path, json=body) as response:
        require(response.status == 200, f"status {response.status}: {await response.text()}")
        return _join((await response.json())["choices"], body)


async def streamed(session, path, body):
    async with session.post(path, json=body | {"stream": True}) as response:
        require(response.status == 200, f"status {response.status}: {await response.text()}")
        *events, done = (await response.text()).removesuffix("\n\n").split("\n\n")
    require(done == "data: [DONE]" and done not in events, f"a stream ended with {done}")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    require(all("choices" in chunk for chunk in chunks), f"a stream failed: {chunks[-1]}")
    return _join([choice for chunk in chunks for choice in chunk["choices"]], body)


def _join(choices, body):
    """For each sequence, its tokens, its text and why it ended."""
    answers = [{"tokens": [], "text": "", "end": None} for _ in range(body.get("n", 1))]
    for choice in choices:
        answer = answers[choice["index"]]
        require(answer["end"] is None, f"a sequence went on after its end: {body}")
        message = choice.get("message") or choice.get("delta") or {}
        answer["tokens"] += choice.get("token_ids") or []
        answer["text"] += choice.get("text") or message.get("content") or ""
        answer["end"] = choice["finish_reason"]
    require(all(answer["end"] for answer in answers), f"a sequence never ended: {body}")
    return answers


async def cancel(session, path, body):
    """Leaves a stream at its first event."""
    async with session.post(path, json=body | {"stream": True}) as response:
        require(response.status == 200, f"status {response.status}")
        await response.content.readline()
        response.close()


async def drop(port, path, body, random):
    """Resets a connection while the request is half sent, queued or running."""
    content = json.dumps(body | {"stream": random.random() < 0.5}).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(head.encode() + (content if random.random() < 0.8 else content[:-5]))
    connection = writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    await asyncio.sleep(random.expovariate(10))
    writer.transport.abort()
