"""Workers get KV from each tier and from each other, and `ask` finds every answer unchanged."""

import socket

import pytest

from cluster.prompts import BLOCKS, FRAME_BYTES, REUSABLE, prompt
from cluster.services import Router, wait_until

WRITTEN, HITS = "kv_tier_written_blocks_total", "kv_tier_hit_blocks_total"


def test_each_tier_restores_what_those_above_it_have_lost(workers, store, ask, tmp_path):
    flags = ["--kv-cache-tokens", 256, "--host-cache-size", "8MiB", "--disk-cache", tmp_path]
    (worker,) = workers([*flags, "--kv-store", store.url])
    assert [ask(worker, prompt(topic)) for topic in (1, 2, 3)] == [0, 0, 0]
    worker.wait_for_metric(WRITTEN, 3 * BLOCKS, tier="host")
    assert ask(worker, prompt(1)) == REUSABLE
    assert worker.metric(HITS) == worker.metric(HITS, tier="host") >= BLOCKS - 1
    assert worker.metric("kv_tier_used_bytes", tier="host") == 3 * BLOCKS * FRAME_BYTES
    assert worker.stop() == 0

    (restarted,) = workers([*flags, "--kv-store", store.url])
    assert ask(restarted, prompt(2)) == REUSABLE
    restarted.wait_for_metric(HITS, BLOCKS, tier="disk")

    for path in tmp_path.glob("*.kv"):
        path.unlink()
    assert ask(restarted, prompt(3)) == REUSABLE
    restarted.wait_for_metric(HITS, BLOCKS, tier="store")
    restarted.wait_for_metric(WRITTEN, BLOCKS, tier="disk")
    assert ask(restarted, prompt(3), cache_salt="another tenant") == 0


def test_replicas_keep_prefix_affinity_and_share_what_they_compute(workers, store, ask):
    replicas = workers(*[["--kv-store", store.url]] * 2)

    def served():
        return [replica.metric("prompt_tokens_total") for replica in replicas]

    def route(topic, question):
        before = served()
        reused = ask(router, prompt(topic, question))
        (index,) = [i for i, count in enumerate(served()) if count > before[i]]
        return index, reused

    urls = [replica.url for replica in replicas]
    with Router("--policy", "cache_aware", "--worker-urls", *urls) as router:
        first, _ = route(1, 0)
        # The router sends a new prefix to the replica with less load.
        with router.stream(prompt=prompt(1, 9), max_tokens=800, n=128):
            assert ask(router, prompt(2)) == 0
        replicas[first].wait_for_metric("requests_running", 0)
        home = {1: first, 2: 1 - first}
        for question in (1, 2, 3):
            for topic in home:
                assert route(topic, question) == (home[topic], REUSABLE)
    assert sum(replica.metric(HITS) for replica in replicas) == 0

    replicas[home[2]].wait_for_metric(WRITTEN, BLOCKS)
    other = replicas[home[1]]
    assert ask(other, prompt(2)) == REUSABLE
    other.wait_for_metric(HITS, BLOCKS, tier="store")


def test_a_prefill_and_a_decode_worker(workers, store, ask):
    prefill, decode = workers(*[["--kv-store", store.url, "--kv-store-ttl", 500]] * 2)
    roles = ["--prefill", prefill.url, "--decode", decode.url]
    with Router("--vllm-pd-disaggregation", *roles) as router:
        # The router reports the prefill worker's cached tokens.
        assert [ask(router, prompt(topic)) for topic in (1, 2, 3)] == [0, 0, 0]
        assert decode.metric("cached_tokens_total") == 3 * REUSABLE
        assert decode.metric(HITS, tier="store") == 3 * BLOCKS
        lifetimes = [store.client.ttl(key) for key in store.client.scan_iter()]
        assert min(lifetimes) > 0 and max(lifetimes) <= 500

        # The prefill worker has this one in its pool, and the store no longer does.
        ask(prefill, prompt(4))
        prefill.wait_for_metric(WRITTEN, 4 * BLOCKS)
        store.client.flushall()
        with router.stream(prompt=prompt(4)) as events:
            assert "data: [DONE]" in list(events)
        assert decode.metric("cached_tokens_total") == 4 * REUSABLE

        store.kill()
        ask(router, prompt(5))
        assert decode.metric("cached_tokens_total") == 4 * REUSABLE


def test_a_request_cannot_name_an_address_and_an_abandoned_transfer_expires(workers, store, ask):
    (worker,) = workers(["--kv-store", store.url, "--kv-store-ttl", 1])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        address = {"remote_host": "127.0.0.1", "remote_port": port}
        address["store_url"] = f"redis://127.0.0.1:{port}"
        assert ask(worker, prompt(1), kv_transfer_params={"do_remote_decode": True, **address}) == 0
        assert (
            ask(worker, prompt(2), kv_transfer_params={"do_remote_prefill": True, **address}) == 0
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    worker.wait_for_metric(WRITTEN, 2 * BLOCKS)
    wait_until(lambda: store.client.keys() == [])
