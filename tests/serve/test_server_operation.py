"""Keys, queues, readers that go away, signals and metrics."""

import asyncio
import contextlib
import http.client
import importlib.util
import json
import os
import signal
import socket

import httpx
import openai
import pytest

from api.scripted_model import ENDLESS, NAN_ID, PROMPT, TEXT
from support.server import MODEL, Server
from trtstack import LLM
from trtstack.serve.routes import create_app
from trtstack.serve.settings import Settings
from trtstack.serve.state import ServerState

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

LONG = {"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": True, "temperature": 0}


@contextlib.contextmanager
def posted(server, **fields):
    """A connection whose request has been sent, and whose reply nobody reads."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(LONG | fields))
        yield connection


@pytest.fixture(scope="module")
def guarded(scripted_engine):
    """Has a key, small limits, and room for 256 tokens of KV."""
    limits = ["--max-body-size", "2KiB", "--max_batch_size", 2, "--max-queue-size", 1]
    pool = ["--kv-cache-tokens", 256]
    extras = ["--host-cache-size", "1MB", "--speculate-ngram"]
    key = {"TRTSTACK_API_KEY": "sesame"}
    with Server(scripted_engine, *limits, *pool, *extras, env=key) as server:
        server.http.headers["authorization"] = "Bearer sesame"
        yield server


def test_the_key_guards_all_but_health_and_metrics(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.client("sesam").completions.create(model=MODEL, prompt=PROMPT)
    assert guarded.client("sesame").models.list().data[0].id == MODEL
    for key in (b"", b"sesame", b"Bearer \xe9"):
        headers = {"authorization": key}
        assert guarded.http.get("/v1/models", headers=headers).status_code == 401
        assert guarded.http.post("/tokenize", headers=headers).status_code == 401
        assert guarded.http.get("/health", headers=headers).status_code == 200
        assert guarded.http.get("/metrics", headers=headers).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_gets_413(guarded, chunked):
    body = json.dumps({"prompt": "x" * 2048}).encode()
    response = guarded.http.post("/v1/completions", content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert "2048 bytes" in response.json()["error"]["message"]


def test_chats_with_no_max_tokens_run_side_by_side(scripted_engine):
    """The pool holds one whole context. A stream opens once it has its first token."""
    chat = {"model": MODEL, "messages": [{"role": "user", "content": PROMPT}], "temperature": 0}
    with (
        Server(scripted_engine, "--kv-cache-tokens", 65536) as server,
        server.client() as client,
        contextlib.ExitStack() as streams,
    ):
        for _ in range(12):
            streams.enter_context(
                client.chat.completions.create(**chat, stream=True, extra_body={"ignore_eos": True})
            )
            assert server.metric("sequences_total") == 0
        server.wait_for_metric("requests_running", 12)


@pytest.mark.parametrize("config", ["auto", pytest.param("vllm", marks=pytest.mark.slow)])
def test_the_models_sampling_fills_what_is_unset(scripted_checkpoint, copy_of, engine_for, config):
    checkpoint = copy_of(scripted_checkpoint)
    (checkpoint / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    hot = {"temperature": 100, "seed": 0, "max_tokens": 8, "logit_bias": {NAN_ID: -100}}
    with Server(engine_for(checkpoint), "--generation-config", config) as server:
        unset, uncut = (server.complete(PROMPT, **hot, top_k=k)["choices"] for k in (None, 0))
    assert uncut[0]["text"] != TEXT[:8]
    assert unset[0]["text"] == (TEXT[:8] if config == "auto" else uncut[0]["text"])


def test_a_prompt_that_nearly_fills_the_pool_runs(guarded):
    limit = guarded.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert limit <= 256
    assert guarded.complete([5] * (limit - 1), max_tokens=1)["usage"]["total_tokens"] == limit


def test_pressure_tiers_and_speculation_show_in_the_metrics(guarded):
    long = {"max_tokens": 200, "ignore_eos": True}
    guarded.complete(PROMPT, **long)  # the script repeats, so drafts fit
    diverging = {"n": 2, "temperature": 5, "seed": 0, "logit_bias": {NAN_ID: -100}}
    reply = guarded.complete(PROMPT, **diverging, **long)
    assert reply["usage"]["completion_tokens"] == 400
    assert guarded.metric("preemptions_total") > 0
    assert guarded.metric("draft_tokens_total") >= guarded.metric("accepted_draft_tokens_total") > 0
    assert 0 < guarded.metric("kv_tier_max_bytes", tier="host") <= 1_000_000


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_count_tokens_and_latencies(server, stream):
    expected = {
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 18,
        "request_duration_seconds_count": 1,
        "generated_tokens_total": 20,
        "prompt_tokens_total": 3,
        "sequences_total": 2,
    }
    before = {name: server.metric(name) for name in expected}
    server.http.post("/v1/completions", json=LONG | {"max_tokens": 10, "n": 2, "stream": stream})
    assert {name: server.metric(name) - before[name] for name in expected} == expected


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"stream": True, "logprobs": 2}], ids=str)
def test_a_disconnect_cancels(server, fields):
    aborted = server.metric("sequences_total", finish_reason="abort")
    with posted(server, **fields):
        server.wait_for_metric("requests_running", 1)
        assert server.complete(PROMPT, max_tokens=99)["choices"][0]["text"] == TEXT
    for gauge in ("requests_running", "kv_blocks_used", "held_sequences"):
        server.wait_for_metric(gauge, 0)
    assert server.metric("sequences_total", finish_reason="abort") == aborted + 1


def test_a_slow_reader_gets_what_it_missed_in_one_chunk(scripted_engine):
    chunks = []

    async def read_slowly(state):
        body = json.dumps(LONG | {"max_tokens": 500, "stream": True, "return_token_ids": True})
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body.encode()})

        async def send(message):  # blocks as uvicorn's does once the socket is full
            chunks.extend(message.get("body", b"").split(b"\n\n")[:-1])
            while state.models.find(MODEL).metrics.generated_tokens < 500:
                await asyncio.sleep(0.01)

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
        await create_app(state)(scope | {"query_string": b""}, inbox.get, send)

    with LLM(scripted_engine, num_threads=1) as llm:
        asyncio.run(read_slowly(ServerState({MODEL: llm}, Settings())))
    choices = [json.loads(chunk.removeprefix(b"data: "))["choices"][0] for chunk in chunks[:-1]]
    assert len(choices) <= 2
    assert sum(len(choice["token_ids"]) for choice in choices) == 500


@pytest.mark.parametrize(
    ("path", "last_events", "error"),
    [
        ("/v1/messages", ["ping", "error"], b'"type":"overloaded_error"'),
        ("/v1/responses", ["response.in_progress", "response.failed"], b'"code":"server_error"'),
    ],
    ids=["messages", "responses"],
)
def test_an_agents_stream_shows_life_and_tells_of_its_failure(
    scripted_engine, monkeypatch, path, last_events, error
):
    monkeypatch.setattr("trtstack.serve.agents.reply._LONGEST_SILENCE", -1)
    sent = bytearray()

    async def shut_down_midway(state):
        question = {"messages": [{"role": "user", "content": PROMPT}], "input": PROMPT}
        inbox = asyncio.Queue()
        body = json.dumps(LONG | question | {"stream": True, "prompt": None}).encode()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            sent.extend(message.get("body", b""))
            state.abort_all()

        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        await create_app(state)(scope | {"query_string": b""}, inbox.get, send)

    with LLM(scripted_engine, num_threads=1) as llm:
        asyncio.run(shut_down_midway(ServerState({MODEL: llm}, Settings())))
    assert sent.decode().splitlines()[::3][-2:] == [f"event: {name}" for name in last_events]
    assert error in sent and b"shutting down" in sent


def test_health_fails_once_the_engine_has_stopped(scripted_engine):
    async def statuses(app):
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            completion = await client.post("/v1/completions", json={"prompt": PROMPT})
            return (await client.get("/health")).status_code, completion.status_code

    with LLM(scripted_engine, num_threads=1) as llm:
        app = create_app(ServerState({MODEL: llm}, Settings()))
        assert asyncio.run(statuses(app)) == (200, 200)
    assert asyncio.run(statuses(app)) == (503, 503)


def test_sigterm_lets_a_stream_finish(scripted_engine):
    with Server(scripted_engine, "--access-log") as server:
        with posted(server, stream=True, max_tokens=2000) as connection:
            response = connection.getresponse()
            server.process.send_signal(signal.SIGTERM)
            last = response.read().split(b"\n\n")[-3]
        assert b'"finish_reason":"length"' in last
        assert server.process.wait(60) == 0
        log = server.process.stdout.read() + server.log()
    assert "POST /v1/completions" in log
    assert PROMPT not in log


def test_the_drain_timeout_ends_requests_with_an_error(scripted_engine):
    with Server(scripted_engine, "--drain-timeout", 0) as server, posted(server) as connection:
        server.wait_for_metric("requests_running", 1)
        assert server.stop() == 0
        assert connection.getresponse().status == 503
        assert server.log() == ""


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--api-key", ""], "API key is empty"),
        (["--api-key", "a", "--api-key", " \n"], "API key is empty"),
        (["--api-key", "a\bc"], "no client can send"),
        (["--api-key-file", os.devnull], "API key is empty"),
        (["--max-body-size", "lots"], "not a size"),
        (["--disk-cache-size", "1G"], "needs --disk-cache"),
        (["--max-draft-len", 4], "needs --speculate-ngram"),
        (["--chat-template", os.devnull], "not a chat template"),
        (["--port", "TAKEN"], "try another --host or --port"),
    ],
)
def test_mistakes_at_the_start(trtstack, scripted_engine, options, complaint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        options = [port if option == "TAKEN" else option for option in options]
        status, _, errors = trtstack("serve", scripted_engine, *options)
    assert status != 0
    assert complaint in errors


def test_a_missing_extra_gives_the_install_command(trtstack, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "uvicorn" else find_spec(name)
    )
    status, _, errors = trtstack("serve", "engine")
    assert (status, "uvicorn" in errors, "pip install" in errors) == (1, True, True)
