"""What a request or a connection may hold, and that its work ends with it."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading

import openai
import pytest

from api.scripted_model import ENDLESS, PROMPT
from support.server import MODEL, Server
from trtstack.frontend.admission import Admission
from trtstack.frontend.failures import Cause, Failure
from trtstack.frontend.workers import Workers, stop_if_abandoned
from trtstack.serve import settings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions

CAPACITY, FILES = 8, 128
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def head(*headers):
    return b"\r\n".join([b"POST /v1/completions HTTP/1.1", b"Host: localhost", *headers, b"", b""])


def endless(**fields):
    """A request's head and body."""
    body = json.dumps({"prompt": PROMPT, "max_tokens": ENDLESS, "ignore_eos": True, **fields})
    return head(b"Content-Length: %d" % len(body)), body.encode()


def status(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read(response.length or 0)
        return response.status


def until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            received += data
    return received


@pytest.fixture(scope="module")
def small(scripted_engine):
    options = ["--max-batch-size", CAPACITY, "--max-queue-size", 0]
    with Server(scripted_engine, *options, max_files=FILES) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def connect(small):
    """connect(data) -> a socket that has sent it."""

    def opened(data=b""):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", small.port), 60))
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
        return connection

    with contextlib.ExitStack() as stack:
        yield opened
    small.wait_for_metric("held_sequences", 0)


def test_a_full_queue_gets_429(small, connect):
    connect(b"".join(endless(n=CAPACITY, temperature=0)))
    small.wait_for_metric("held_sequences", CAPACITY)
    with pytest.raises(openai.RateLimitError) as refusal:
        small.client().completions.create(model=MODEL, prompt=PROMPT)
    assert refusal.value.response.headers["retry-after"] == "1"
    assert "429: the server is busy with its limit of 8 sequences" in small.log()


def test_late_bodies_cannot_pass_the_capacity(small, connect):
    request_head, body = endless(n=5, temperature=0, stream=True)
    connections = [connect(request_head) for _ in range(4)]
    small.wait_for_metric("held_sequences", 4)
    for connection in connections:
        connection.sendall(body)
    assert sorted(map(status, connections)) == [200, 429, 429, 429]
    assert small.metric("held_sequences") == 5


def test_a_request_that_could_never_fit_is_told_so(small):
    response = small.http.post("/v1/completions", json={"prompt": ["a", "b"], "n": 5})
    assert (response.status_code, response.json()["error"]["code"]) == (429, "request_too_large")


def test_half_sent_bodies_give_way(small, connect):
    request_head, body = endless(max_tokens=1)
    connections = []
    for count in range(1, CAPACITY + 1):
        connections.append(connect(request_head + body[:5]))
        small.wait_for_metric("held_sequences", count)
    assert small.complete(PROMPT, max_tokens=1)["choices"][0]["text"] == "a"
    for connection in connections:
        connection.sendall(body[5:])
    assert list(map(status, connections)) == [429] + [200] * (CAPACITY - 1)


@pytest.mark.parametrize("sent", [b"", HEALTH[:-2], HEALTH, endless()[0]], ids=range(4))
def test_idle_connections_give_way_and_streams_do_not(small, connect, sent):
    stream = connect(b"".join(endless(temperature=0)))
    small.wait_for_metric("requests_running", 1)
    idle = [connect(sent) for _ in range(2 * FILES)]
    assert status(connect(HEALTH)) == 200
    until_closed(idle[0])
    assert small.metric("requests_running") == 1
    assert "closed a connection: it was the idlest" in small.log()
    stream.close()
    small.wait_for_metric("requests_running", 0)


@pytest.mark.slow
def test_headers_have_a_deadline_and_keep_alive_a_longer_one(small, connect):
    refused = connect(head(b"Content-Length: 2", b"Origin: null"))
    assert status(refused) == 403
    refused.sendall(b"{}")
    answered = connect(HEALTH)
    assert status(answered) == 200
    answered.sendall(b"GET /hea")
    assert list(map(until_closed, [connect(), connect(HEALTH[:-2]), answered])) == [b""] * 3
    assert f"no request came within {settings.MAX_HEADER_SECONDS} s" in small.log()
    refused.sendall(HEALTH)
    assert status(refused) == 200


@pytest.mark.parametrize(
    "sent",
    [
        head(b"A: " + b"a" * 40_000)[:-4],
        head(*[b"A: a"] * 200),
        head(b"Transfer-Encoding: chunked") + b"0\r\nA: " + b"a" * 40_000,
    ],
    ids=["bytes", "count", "trailer"],
)
def test_headers_are_bounded(connect, sent):
    assert b"more than 128 headers or 16384 bytes" in until_closed(connect(sent))


def test_a_body_in_many_chunks_and_pipelined_requests_are_served(connect):
    body = b'{"prompt": "a", "max_tokens": 1}'.ljust(10_000)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    last = HEALTH[:-2] + b"Connection: close\r\n\r\n"
    connection = connect(head(b"Transfer-Encoding: chunked") + chunks + HEALTH + last)
    assert until_closed(connection).count(b"HTTP/1.1 200") == 3


@pytest.mark.parametrize("copies", [1, 10_000])
def test_bytes_sent_ahead_do_not_hide_a_disconnect(small, connect, copies):
    connection = connect(b"".join(endless(temperature=0)))
    small.wait_for_metric("requests_running", 1)
    lengths = small.metric("sequences_total", finish_reason="length")
    with connection, contextlib.suppress(ConnectionError):
        connection.sendall(HEALTH * copies)
    small.wait_for_metric("requests_running", 0)
    assert small.metric("sequences_total", finish_reason="length") == lengths


def test_large_requests_share_a_budget_that_small_ones_pass():
    admission, ended, megabyte = Admission(10, 10, 3 << 20), [], 1 << 20
    with contextlib.ExitStack() as stack:
        arriving, whole, large, little = (
            stack.enter_context(admission.ticket(ended.append)) for _ in range(4)
        )
        admission.hold(arriving, sequences=1, size=megabyte, arriving=True)
        admission.hold(whole, sequences=1, size=2 * megabyte)
        admission.hold(little, sequences=1, size=1000)
        with pytest.raises(Failure, match="3145728 bytes"):
            admission.hold(large, sequences=1, size=2 * megabyte)
        assert not ended  # since its place would not have been enough
        admission.hold(large, sequences=1, size=megabyte // 2)
        assert [error.cause for error in ended] == [Cause.BUSY]
    assert admission.sequences == 0


def test_abandoned_work_stops_and_holds_up_no_smaller_work():
    workers, started, released, steps = Workers(), threading.Event(), threading.Event(), []

    def work():
        steps.append("first")
        started.set()
        released.wait(60)
        stop_if_abandoned()
        steps.append("second")

    async def abandon():
        large = [asyncio.create_task(workers.run(8 << 20, work)) for _ in range(3)]
        assert await workers.run(100, lambda: started.wait(60))
        for task in large:
            task.cancel()
        await asyncio.wait(large)
        released.set()
        workers.join()

    asyncio.run(abandon())
    assert steps == ["first"]


def test_shutdown_ends_requests_at_every_stage(scripted_engine):
    batch = b"".join(endless(prompt=["a1" * 25_000] * 128, max_tokens=1))
    with Server(scripted_engine, "--drain-timeout", 0) as server, contextlib.ExitStack() as stack:
        connections = []
        for sent in (endless()[0], batch, batch):  # arriving, being tokenized, and waiting for that
            connections.append(stack.enter_context(socket.socket()))
            connections[-1].connect(("127.0.0.1", server.port))
            connections[-1].sendall(sent)
        server.wait_for_metric("held_sequences", 2 * 128 + 1)
        assert server.stop() == 0
        assert list(map(status, connections)) == [503] * 3
        assert server.log() == ""
