"""A real Mooncake master and clients. A client listens on every interface, whatever it is told, so
this file runs itself in a network namespace that has only loopback."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cluster.prompts import FIELDS, REUSABLE, answer, cached, prompt
from cluster.services import ISOLATED, Service, wait_until
from support.server import Server
from trtstack.executor.stores.mooncake import Store

URL = "mooncake://127.0.0.1?listen_on_all_interfaces=true"

pytestmark = pytest.mark.slow


def test_workers_share_kv_through_mooncake(engine):
    run_isolated(share_kv, engine)


def test_a_failed_read_is_no_miss():
    run_isolated(fail_to_read)


def run_isolated(check, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [*ISOLATED, sys.executable, __file__, check.__name__, *arguments]
    subprocess.run(command, env=environment, check=True)


class Master(Service):
    port = 50051

    def __init__(self):
        import mooncake

        program = Path(mooncake.__file__).with_name("mooncake_master")
        self.command = [program, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"]


def share_kv(engine):
    def ask(worker, topic, role):
        reply = worker.complete(prompt(topic), kv_transfer_params={role: True}, **FIELDS)
        assert answer(reply) == answer(cold.complete(prompt(topic), **FIELDS))
        return cached(reply)

    def transfer(topic):
        assert ask(prefill, topic, "do_remote_decode") == 0
        return ask(decode, topic, "do_remote_prefill")

    with (
        Server(engine, "--no-kv-reuse") as cold,
        Server(engine, "--kv-store", f"{URL}&segment_bytes={64 << 20}") as prefill,
        Server(engine, "--kv-store", URL) as decode,
    ):
        assert transfer(1) == 0  # the workers are up before the master
        with Master() as master:
            wait_until(lambda: all("in use again" in each.log() for each in (prefill, decode)))
            assert transfer(2) == REUSABLE

            master.process.send_signal(signal.SIGSTOP)
            assert transfer(3) == 0
            master.process.send_signal(signal.SIGCONT)
            wait_until(lambda: all(e.log().count("in use again") == 2 for e in (prefill, decode)))
            assert transfer(4) == REUSABLE
        assert transfer(5) == 0
        assert [prefill.stop(), decode.stop()] == [0, 0]


def fail_to_read():
    block, buffer = bytes(2 << 20), memoryview(bytearray(2 << 20))
    lender = Store(f"{URL}&segment_bytes={64 << 20}", None)
    cramped = Store(f"{URL}&buffer_bytes={len(block) // 2}", None)
    with contextlib.closing(lender), contextlib.closing(cramped):
        with Master():
            lender.put("block", memoryview(block))
            assert bytes(lender.get("block", buffer)) == block
            assert cramped.get("absent", buffer) is None
            cramped.erase("absent")
            with pytest.raises(RuntimeError, match="could not read it"):
                cramped.get("block", buffer)
        for call in (lambda key: lender.get(key, buffer), lender.erase):
            with pytest.raises(ConnectionError):
                call("block")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
