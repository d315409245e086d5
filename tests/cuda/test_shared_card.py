"""Several engines on one emulated card."""

import pytest

from trtstack import SamplingParams, _executor
from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.frontend.engines import open_engines


@pytest.fixture(scope="module")
def engines(tiny_checkpoint, engine_for):
    """A token takes three times the cache in the second."""
    checkpoints = [tiny_checkpoint("llama", num_hidden_layers=layers) for layers in (1, 3)]
    limits = {"max_batch_size": 4, "max_num_tokens": 64}
    return [str(engine_for(each, target="cuda", **limits)) for each in checkpoints]


def pool_tokens(llm):
    llm.generate([1, 2, 3], SamplingParams(max_tokens=1))
    cache = llm.get_stats()[-1].kv_cache_stats
    return cache.max_num_blocks * cache.tokens_per_block


@pytest.mark.parametrize(("fraction", "taken"), [(None, 0.9), (0.3, 0.3)])
def test_caches_hold_as_many_tokens_and_take_what_one_would(emulate, engines, fraction, taken):
    emulate(memory_mb=800)
    free, _ = _executor.gpu_memory("cuda")
    with open_engines(engines, {}, RuntimeOptions(kv_cache_fraction=fraction)) as llms:
        assert [str(llm.engine.path) for llm in llms] == engines
        assert 1 - _executor.gpu_memory("cuda")[0] / free == pytest.approx(taken, abs=0.04)
        first, second = map(pool_tokens, llms)
    assert first == pytest.approx(second, rel=0.25)  # the buffers come out of the last one's share


def test_a_given_size_is_kept_and_threads_are_for_a_cpu_engine(
    emulate, engines, tiny_llama, engine_for
):
    emulate(memory_mb=200)
    models = [*engines, str(engine_for(tiny_llama))]
    with open_engines(models, {}, RuntimeOptions(kv_cache_tokens=320, threads=1)) as llms:
        first, second, _ = map(pool_tokens, llms)
    assert first == 320
    assert second > 100 * first


def test_weights_that_do_not_fit_together_are_refused(emulate, tiny_checkpoint, engine_for):
    emulate(memory_mb=8)
    engine = str(engine_for(tiny_checkpoint("llama", vocab_size=32768), target="cuda"))
    with (
        pytest.raises(RuntimeError, match="or serve fewer engines"),
        open_engines([engine, engine], {}, RuntimeOptions()),
    ):
        pass
