"""The Redis client: URLs, TLS, clusters, and peers that do not behave."""

import contextlib
import gc
import signal
import socket
import subprocess
import threading
import time
import weakref

import pytest

import trtstack.executor as trtllm
from api.executor_helpers import open_executor
from api.invariance import Workload
from cluster.restoring import check_restored
from cluster.services import Redis, free_port, redis_cluster, wait_until
from trtstack import LLM
from trtstack.executor.stores import open_store, redis
from trtstack.executor.stores.redis_url import parse_url

KEYS = [f"trtstack:kv:{number}" for number in range(20)]


@pytest.fixture(scope="module")
def workload(engine):
    return Workload(engine, prompt_lengths=(65, 290), max_tokens=2)


def make_certificate(folder, name):
    """Signed by itself, for 127.0.0.1."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return certificate, key


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"), "store")


def tls_options(tls):
    return "ssl_ca_certs={0}&ssl_certfile={0}&ssl_keyfile={1}".format(*tls)


def opened(url):
    return contextlib.closing(open_store(url, None))


def read(store, key, size=4):
    value = store.get(key, memoryview(bytearray(size)))
    return None if value is None else bytes(value)


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("redis://cache", (b"", b"", "cache", 6379, 0)),
        ("valkey://me:p%40s/s?:@[::1]:7000/3", (b"me", b"p@s/s?:", "::1", 7000, 3)),
        ("redis://:%ffs@cret@[::1]/", (b"", b"\xffs@cret", "::1", 6379, 0)),
    ],
)
def test_urls_are_read(url, parts):
    url = parse_url(url)
    assert (url.user, url.password, url.host, url.port, url.database) == parts


@pytest.mark.parametrize(
    "url",
    [
        *("redis://:secret@", "redis://secret@h", "redis://:secret", "redis://u:secret"),
        *("redis://:secret%4@h", "redis://:secret@h:70000", "redis://:secret@h/x"),
        *("redis://h?password=secret", "redis://:secret:1", "redis://h?cluster=secret"),
        *("redis://:secret@h/1?cluster=true", "redis://h?ssl_ca_certs=secret"),
        *("rediss://h?ssl_ca_certs=/no/secret", "rediss://h?ssl_keyfile=/no/secret"),
        "rediss://:secret@h?ssl_cert_reqs=none",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(ValueError, match=r"^store_url") as refusal:
        parse_url(url)
    assert "secret" not in str(refusal.value)


def test_tls_proves_both_sides(workload, tls, tmp_path):
    stranger, _ = make_certificate(tmp_path, "stranger")
    with Redis(tls=tls) as server:
        check_restored(workload, store_url=f"{server.url}?{tls_options(tls)}")
        for url, complaint in (
            (f"{server.url}?ssl_ca_certs={stranger}", "self.signed"),
            (server.url, "self.signed"),
            (f"rediss://localhost:{server.port}?{tls_options(tls)}", "Hostname mismatch"),
        ):
            with pytest.raises(ValueError, match=f"is not trusted: {complaint}"):
                open_store(url, None)
        for url in (f"{server.url}?ssl_ca_certs={tls[0]}", f"redis://127.0.0.1:{server.port}"):
            with opened(url) as store, pytest.raises(ConnectionError):
                store.touch(KEYS)


def test_a_cluster_spreads_blocks_over_its_nodes(workload, tls, tmp_path):
    rights = ["~trtstack:kv:*", "+@read", "+@write"]
    users = ["--user", "worker", "on", ">s3cret", *rights, "+cluster|slots", "+command", "+asking"]
    users += ["--user", "plain", "on", ">s3cret", *rights]
    with redis_cluster(tmp_path, *users, tls=tls) as nodes:
        address = f"127.0.0.1:{nodes[0].port}?{tls_options(tls)}"
        url = f"rediss://worker:s3cret@{address}&cluster=true"
        check_restored(workload, store_url=url)
        with opened(url) as store:
            for key in KEYS:
                store.put(key, memoryview(b"abcd"))
        assert all(node.client.dbsize() > 0 and node.client.acl_log() == [] for node in nodes)
        for url, complaint in (
            (f"rediss://worker:s3cret@{address}", "a node of a cluster, so add \\?cluster=true"),
            (f"rediss://plain:s3cret@{address}&cluster=true", "NOPERM.*cluster"),
            (f"rediss://worker:s3cr3t@{address}&cluster=true", "refuses the user or password"),
        ):
            with pytest.raises(ValueError, match=complaint) as refusal:
                open_store(url, None)
            assert "s3cr" not in str(refusal.value)


def test_a_single_server_is_not_taken_for_a_cluster(store):
    with pytest.raises(ValueError, match="cluster support disabled"):
        open_store(f"{store.url}?cluster=true", None)


@pytest.mark.slow
def test_a_cluster_may_start_late_move_a_slot_and_lose_a_node(tmp_path):
    def is_whole():
        with contextlib.suppress(ConnectionError):
            return all(store.touch(KEYS))

    with redis_cluster(tmp_path) as nodes:
        first, second, third = nodes
        first.process.send_signal(signal.SIGSTOP)
        with opened(f"{first.url}?cluster=true") as store:
            first.process.send_signal(signal.SIGCONT)
            for key in KEYS:
                store.put(key, memoryview(b"abcd"))

            key = second.client.keys()[0].decode()
            slot = second.client.cluster("KEYSLOT", key)
            source, target = (node.client.cluster("MYID") for node in (second, third))
            third.client.cluster("SETSLOT", slot, "IMPORTING", source)
            second.client.cluster("SETSLOT", slot, "MIGRATING", target)
            second.client.migrate("127.0.0.1", third.port, key, 0, 10_000)
            assert read(store, key) == b"abcd" and is_whole()
            for node in (third, second, first):
                node.client.cluster("SETSLOT", slot, "NODE", target)
            assert read(store, key) == b"abcd" and is_whole()

            third.process.send_signal(signal.SIGSTOP)
            for call in (lambda: read(store, key), lambda: store.touch(KEYS)):
                with pytest.raises(ConnectionError):
                    call()
            third.process.send_signal(signal.SIGCONT)
            wait_until(is_whole)


@contextlib.contextmanager
def store_that_gets(*pieces):
    """Its peer answers the next call with these pieces, 50 ms apart, and hangs up."""
    port = free_port()

    def answer():
        with contextlib.suppress(OSError), listener.accept()[0] as peer:
            peer.recv(4096)
            for piece in pieces:
                peer.sendall(piece)
                time.sleep(0.05)

    with (
        opened(f"redis://127.0.0.1:{port}") as store,
        socket.create_server(("127.0.0.1", port)) as listener,
    ):
        threading.Thread(target=answer, daemon=True).start()
        yield store


@pytest.mark.parametrize(
    ("pieces", "value"),
    [
        ([b"$4\r\nab\r\n\r\n"], b"ab\r\n"),
        ([b"$4\r\nab", b"cd\r", b"\n"], b"abcd"),
        ([b"$", b"4\r\nabcd\r\n"], b"abcd"),
        ([b"$2\r\nab\r\n"], b"ab"),
        ([b"$-1\r\n"], None),
    ],
)
def test_a_value_may_come_in_any_pieces(pieces, value):
    with store_that_gets(*pieces) as store:
        assert read(store, "key") == value


@pytest.mark.parametrize(
    "reply",
    [
        *(b"", b"\r\n", b"$4\r\nab", b"$4\r\nabcdef\r\n", b"$x\r\n", b"$99999999999\r\n"),
        *(b"HTTP/1.1 400\r\n", b"$$$$", b"-LOADING the data set\r\n", b"-BUSY with a script\r\n"),
    ],
)
def test_a_reply_that_is_torn_or_foreign_takes_the_store_out_of_use(reply):
    with store_that_gets(reply) as store, pytest.raises(ConnectionError, match="the store at"):
        read(store, "key")


@pytest.mark.parametrize("size", [100, 4])
def test_a_reply_that_trickles_meets_the_deadline(size, monkeypatch):
    monkeypatch.setattr(redis, "STORE_TIMEOUT_S", 0.5)
    with (
        store_that_gets(b"$100\r\n", *[b"x"] * 100, b"\r\n") as store,
        pytest.raises(ConnectionError, match=r"took more than 0\.5 s"),
    ):
        read(store, "key", size)


@pytest.mark.parametrize("open_engine", [open_executor, LLM])
def test_garbage_may_be_collected_on_a_thread_of_its_own_tier(open_engine, engine, monkeypatch):
    is_garbage, is_closed = threading.Event(), threading.Event()

    def touch(*_):  # a store that is down is probed twice a second
        if is_garbage.is_set():
            gc.collect()
        raise ConnectionError("down")

    monkeypatch.setattr(redis.Store, "touch", touch)
    monkeypatch.setattr(redis.Store, "close", lambda _: is_closed.set())
    config = trtllm.KvCacheConfig(store_url=f"redis://127.0.0.1:{free_port()}")
    owner = open_engine(engine, kv_cache_config=config)
    owner.cycle, alive = owner, weakref.ref(owner)
    del owner
    is_garbage.set()
    assert is_closed.wait(60) and alive() is None
