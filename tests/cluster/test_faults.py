"""Whatever happens to a tier or a neighbour, `ask` gets an answer, and the same one."""

import fcntl
import os
import select
import signal
from concurrent.futures import ThreadPoolExecutor

from cluster.prompts import BLOCK, BLOCKS, FRAME_BYTES, REUSABLE, prompt
from cluster.services import Router, StallingRelay, wait_until

SEND = {"kv_transfer_params": {"do_remote_decode": True}}
RECEIVE = {"kv_transfer_params": {"do_remote_prefill": True}}


def test_the_store_is_killed_frozen_and_filled(workers, store, ask):
    pair = first, second = workers(*[["--kv-store", store.url]] * 2)

    def wait_for_recovery(times):
        wait_until(lambda: all(worker.log().count("in use again") == times for worker in pair))

    def under_load(topics, fault):
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(ask, worker, prompt(topic)) for topic in topics for worker in pair]
            jobs[0].result()
            fault()
            for job in jobs:
                job.result()
        for worker in pair:
            assert ask(worker, prompt(topics.stop + pair.index(worker)), **SEND) == 0
            assert worker.metric("kv_tier_errors_total") > 0

    under_load(range(1, 9), store.kill)
    store.start()
    wait_for_recovery(1)
    assert [ask(first, prompt(20), **SEND), ask(second, prompt(20), **RECEIVE)] == [0, REUSABLE]

    under_load(range(21, 29), lambda: store.process.send_signal(signal.SIGSTOP))
    store.process.send_signal(signal.SIGCONT)
    wait_for_recovery(2)
    assert [ask(first, prompt(40), **SEND), ask(first, prompt(41), **SEND)] == [0, 0]

    store.client.config_set("maxmemory", 1)  # it refuses writes, and can still be read
    assert [ask(first, prompt(42), **SEND), ask(second, prompt(42), **RECEIVE)] == [0, 0]
    assert ask(second, prompt(41), **RECEIVE) == REUSABLE
    assert "OOM" in first.log()


def test_a_worker_is_killed_in_the_middle_of_two_writes(workers, store, ask, tmp_path):
    # A pipe in place of the disk tier's next file stops that write partway, with the lock held.
    incoming = tmp_path / "trtstack-kv.incoming"
    os.mkfifo(incoming)
    with (
        os.fdopen(os.open(incoming, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe,
        StallingRelay(store.port, limit=FRAME_BYTES * 5 // 2) as relay,
    ):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        victim, survivor = workers(
            ["--disk-cache", tmp_path, "--kv-store", f"redis://127.0.0.1:{relay.port}"],
            ["--disk-cache", tmp_path, "--kv-store", store.url],
        )
        with Router("--policy", "round_robin", "--worker-urls", victim.url, survivor.url) as router:
            assert ask(victim, prompt(1)) == 0
            assert relay.stalled.wait(60) and select.select([pipe], [], [], 60)[0]
            victim.kill()
            torn = pipe.read()
            assert 0 < len(torn) < FRAME_BYTES
            incoming.unlink()
            incoming.write_bytes(torn)

            assert store.client.dbsize() == 2
            assert ask(router, prompt(1)) == 2 * BLOCK
            assert [ask(router, prompt(topic)) for topic in (2, 3, 4)] == [0, 0, 0]
    survivor.wait_for_metric("kv_tier_written_blocks_total", 4 * BLOCKS, tier="disk")
    assert survivor.metric("kv_tier_errors_total") == 0
    (restarted,) = workers(["--disk-cache", tmp_path])
    assert ask(restarted, prompt(1)) == REUSABLE


def test_stored_blocks_are_corrupted(workers, store, ask, tmp_path):
    damages = [
        lambda frame, other: frame[:9000] + bytes([frame[9000] ^ 1]) + frame[9001:],
        lambda frame, other: frame[: len(frame) // 2],
        lambda frame, other: b"",
        lambda frame, other: frame + b"more",
        lambda frame, other: frame[:4] + b"\1" + frame[5:],  # another version
        lambda frame, other: other,  # whole, and another block's
    ]
    on_disk, in_store = ["--disk-cache", tmp_path], ["--kv-store", store.url]
    writer, *readers = workers(on_disk + in_store, on_disk, in_store)
    for index, damage in enumerate(damages):
        before = set(tmp_path.glob("*.kv"))
        ask(writer, prompt(index))
        writer.wait_for_metric("kv_tier_written_blocks_total", 2 * BLOCKS * (index + 1))
        paths = sorted(set(tmp_path.glob("*.kv")) - before, key=lambda p: p.stat().st_mtime_ns)
        path, frame = paths[index], paths[index].read_bytes()
        key = f"trtstack:kv:{frame[16:48].hex()}"
        path.write_bytes(damage(frame, paths[index - 1].read_bytes()))
        store.client.set(key, path.read_bytes())

        for reader in readers:
            assert ask(reader, prompt(index), **RECEIVE) == index * BLOCK
            reader.wait_for_metric("kv_tier_damaged_blocks_total", index + 1)
            rewritten = sum(BLOCKS - earlier for earlier in range(index + 1))
            reader.wait_for_metric("kv_tier_written_blocks_total", rewritten)
        assert path.read_bytes() == store.client.get(key) == frame
