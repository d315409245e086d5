"""`max_attention_window` is accepted, in every API, unless it would hide a token from a layer."""

import pytest

import trtstack.executor as trtllm
from support.checkpoints import WINDOW, save_tiny_checkpoint
from trtstack.llmapi import LLM, KvCacheConfig
from trtstack.runtime import ModelRunnerCpp

LONGEST = 2 * WINDOW


@pytest.fixture(scope="module")
def engine(engine_for, tmp_path_factory):
    """A layer with a window, then one without."""
    folder = tmp_path_factory.mktemp("windows")
    layers = ["sliding_attention", "full_attention"]
    save_tiny_checkpoint(folder, "gemma2", num_hidden_layers=2, layer_types=layers)
    return engine_for(folder, max_seq_len=LONGEST)


def executor(engine, windows):
    cache = trtllm.KvCacheConfig(max_attention_window=windows)
    config = trtllm.ExecutorConfig(kv_cache_config=cache, num_threads=1)
    trtllm.Executor(engine, executor_config=config).shutdown()


def llm(engine, windows):
    LLM(engine, kv_cache_config=KvCacheConfig(max_attention_window=windows), num_threads=1).close()


def llm_with_a_dict(engine, windows):
    LLM(engine, kv_cache_config={"max_attention_window": windows}, num_threads=1).close()


def runner(engine, windows):
    ModelRunnerCpp.from_dir(engine, max_attention_window_size=windows, num_threads=1)


@pytest.mark.parametrize("start", [executor, llm, llm_with_a_dict, runner])
def test_only_windows_that_hide_nothing_are_accepted(engine, start):
    start(engine, [LONGEST])
    start(engine, [WINDOW, LONGEST])
    for windows in ([LONGEST - 1], [LONGEST, WINDOW], [WINDOW - 1, LONGEST]):
        with pytest.raises(ValueError, match=f"max_attention_window of {min(windows)} is not"):
            start(engine, windows)


def test_a_short_sequence_fits_a_short_window(engine):
    LLM(engine, max_seq_len=9, max_attention_window=9, num_threads=1).close()
    runner = ModelRunnerCpp.from_dir(engine, num_threads=1)
    runner.generate([[5, 6]], max_new_tokens=3, max_attention_window_size=5)
    with pytest.raises(ValueError, match="a layer attends to 5 tokens"):
        runner.generate([[5, 6]], max_new_tokens=3, max_attention_window_size=4)


def test_the_flag_takes_several_windows(engine, trtstack):
    line = ["bench", str(engine), "--input-len=4", "--output-len=2", "--requests=1", "--threads=1"]
    assert trtstack(*line, "--max_attention_window_size", str(WINDOW), str(LONGEST))[0] == 0
    status, _, err = trtstack(*line, "--max_attention_window_size", str(LONGEST), str(WINDOW))
    assert status == 1 and f"a layer attends to {LONGEST} tokens" in err
