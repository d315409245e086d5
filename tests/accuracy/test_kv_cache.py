"""8-bit KV caches on the cpu target, against transformers with K and V rounded the same way."""

import numpy as np
import pytest
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from accuracy.comparison import (
    engine_logits,
    load_reference,
    random_ids,
    reference_logits,
    row_errors,
)
from accuracy.cuda_reference import to_e4m3
from api.executor_helpers import complete, open_executor

IDS = random_ids(300)


def to_int8_heads(x):
    step = (x.abs().amax(dim=-1, keepdim=True) / 127).bfloat16().float()
    return (x / step).round() * step


def attend_with(rounding):
    def attend(module, query, key, value, *arguments, **keywords):
        key, value = rounding(key), rounding(value)
        return sdpa_attention_forward(module, query, key, value, *arguments, **keywords)

    return attend


AttentionInterface.register("fp8_rounded", attend_with(to_e4m3))
AttentionInterface.register("int8_rounded", attend_with(to_int8_heads))


@pytest.mark.parametrize("cache", ["fp8", "int8"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_engine_matches_the_rounded_model(family, cache, tiny_checkpoint, engine_for):
    reference = load_reference(tiny_checkpoint(family))
    exact = reference_logits(reference, IDS)
    reference.set_attn_implementation(f"{cache}_rounded")
    rounded = reference_logits(reference, IDS)
    actual = engine_logits(engine_for(tiny_checkpoint(family), kv_cache_dtype=cache), IDS)
    # A value on the edge between two codes may round either way, but few lie there.
    assert np.median(row_errors(actual, rounded)) < np.median(row_errors(exact, rounded)) / 4


def test_the_same_memory_holds_about_twice_the_tokens(tiny_llama, engine_for):
    def blocks(cache):
        engine = engine_for(tiny_llama, dtype="float16", kv_cache_dtype=cache)
        with open_executor(engine) as executor:
            complete(executor, [1], 1)
            return executor.get_latest_iteration_stats()[-1].kv_cache_stats.max_num_blocks

    # The default pool follows the machine's free memory where that is low, so it may drift.
    assert blocks("fp8") / blocks("auto") == pytest.approx(2, rel=0.05)
    assert blocks("int8") / blocks("auto") == pytest.approx(128 / 66, rel=0.05)
