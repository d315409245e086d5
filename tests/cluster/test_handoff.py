"""Caches other than plain K and V pass from a prefill worker to a decode worker."""

import pytest

from cluster.prompts import FIELDS, REUSABLE, answer, prompt, worded
from cluster.services import Router
from support.server import Server


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "deepseek_v4"])
def test_the_decode_worker_goes_on(family, tiny_checkpoint, engine_for, store, tmp_path):
    engine = engine_for(worded(tiny_checkpoint(family), tmp_path), target="cpu")
    with (
        Server(engine, "--kv-store", store.url) as prefill,
        Server(engine, "--kv-store", store.url) as decode,
        Router(
            "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
        ) as both,
    ):
        handed_over = both.complete(prompt(1), **FIELDS)
        assert decode.metric("cached_tokens_total") == REUSABLE
        assert answer(handed_over) == answer(
            prefill.complete(prompt(1), **FIELDS, cache_salt="cold")
        )

        with both.stream(prompt=prompt(2), max_tokens=800, n=16):  # and its client leaves
            pass
        decode.wait_for_metric("requests_running", 0)
        decode.wait_for_metric("kv_blocks_used", 0)
        if family != "deepseek_v4":
            assert decode.metric("state_slots_used") == 0 < decode.metric("state_slots")
