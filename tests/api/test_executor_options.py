"""The request and config classes, used as TensorRT-LLM programs use them."""

import os
import pickle
from dataclasses import fields

import pytest

import trtstack.executor as trtllm
from trtstack import _executor
from trtstack.compat.engine_options import ENGINE_OPTIONS
from trtstack.compat.request_options import SAMPLING_OPTIONS


def request(**fields):
    return trtllm.Request([1, 2], 3, **fields)


def test_defaults():
    config, cache = trtllm.ExecutorConfig(), trtllm.KvCacheConfig()
    assert (config.max_beam_width, config.batching_type) == (None, trtllm.BatchingType.INFLIGHT)
    assert config.enable_chunked_context
    assert (config.iter_stats_max_iterations, config.request_stats_max_iterations) == (1000, 0)
    assert config.scheduler_config.capacity_scheduler_policy.name == "MAX_UTILIZATION"
    assert cache.enable_block_reuse and cache.onboard_blocks and not cache.enable_partial_reuse
    assert (request().streaming, request().priority, request().end_id) == (False, 0.5, None)
    assert (request().sampling_config.beam_width, request().sampling_config.top_k) == (1, None)


def test_the_module_refuses_a_key_that_it_does_not_read():
    with pytest.raises(ValueError, match="'top_a' is not a field"):
        _executor.validate_sampling_config({"top_k": 1, "top_a": None})
    with pytest.raises(ValueError, match="'tiers' is not a field"):
        _executor.Executor(b"never opened", {"kv_cache_config": {"tiers": 2}})


def test_positional_order():
    output = trtllm.OutputConfig(True, False, False, True)
    assert output == trtllm.OutputConfig(return_log_probs=True, exclude_input_from_output=True)
    config = trtllm.ExecutorConfig(1, trtllm.SchedulerConfig(), trtllm.KvCacheConfig(False, 64))
    assert config.kv_cache_config == trtllm.KvCacheConfig(enable_block_reuse=False, max_tokens=64)


def test_older_names():
    config = trtllm.SamplingConfig(random_seed=7, min_length=2)
    assert (config.seed, config.min_tokens, config.random_seed) == (7, 2, 7)
    config.random_seed = 8
    assert config.seed == 8
    assert trtllm.Request(input_token_ids=[1], max_new_tokens=5).max_tokens == 5
    with pytest.raises(TypeError, match="random_seed is another name for seed"):
        trtllm.SamplingConfig(seed=1, random_seed=2)


def test_a_request_keeps_its_own_copies():
    config, prompt = trtllm.SamplingConfig(seed=1), [1, 2]
    first = trtllm.Request(prompt, 3, sampling_config=config)
    config.seed = 2
    prompt.append(3)
    first.sampling_config.top_k = 4
    assert first == request(sampling_config=trtllm.SamplingConfig(seed=1, top_k=4))
    assert pickle.loads(pickle.dumps(first)) == first


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (trtllm.SamplingConfig, "beam_search_diversity_rate", 0.5),
        (trtllm.OutputConfig, "return_encoder_output", True),
        (request, "prompt_tuning_config", object()),
        (request, "external_draft_tokens_config", object()),
        (request, "kv_cache_retention_config", object()),
        (trtllm.ExecutorConfig, "parallel_config", object()),
        (trtllm.KvCacheConfig, "sink_token_length", 4),
    ],
)
def test_absent_options_are_refused_by_name(make, name, value):
    with pytest.raises(ValueError, match=rf"{name} is not supported: \w"):
        make(**{name: value})
    options = make(**{name: getattr(make(), name)})
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        setattr(options, name, value)


def test_every_foreign_field_has_a_rule():
    kinds = (trtllm.Request, trtllm.SamplingConfig, trtllm.OutputConfig, trtllm.ExecutorConfig)
    kinds += (trtllm.KvCacheConfig, trtllm.SchedulerConfig, trtllm.GuidedDecodingConfig)
    kinds += (trtllm.PeftCacheConfig,)
    foreign = {f.name for kind in kinds for f in fields(kind) if "foreign" in f.metadata}
    assert "beam_width_array" in foreign and foreign <= {*ENGINE_OPTIONS, *SAMPLING_OPTIONS}


def test_a_name_has_one_rule_unless_it_has_two_meanings():
    shared = ENGINE_OPTIONS.keys() & SAMPLING_OPTIONS.keys()
    differing = {name for name in shared if ENGINE_OPTIONS[name] is not SAMPLING_OPTIONS[name]}
    assert differing == {"random_seed", "beam_width"}  # of an engine or a request


def test_configs_that_only_tune_are_accepted():
    config = trtllm.ExecutorConfig(
        scheduler_config=trtllm.SchedulerConfig(
            dynamic_batch_config=trtllm.DynamicBatchConfig(True, False, 128)
        ),
        kv_cache_config=trtllm.KvCacheConfig(onboard_blocks=False),
        extended_runtime_perf_knob_config=trtllm.ExtendedRuntimePerfKnobConfig(),
    )
    assert config._to_native() == trtllm.ExecutorConfig()._to_native()


def test_absent_classes_are_refused_by_name():
    with pytest.raises(AttributeError, match="PromptTuningConfig is not supported"):
        trtllm.PromptTuningConfig()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", -1),
        ("top_k", 1.5),
        ("top_p", 0),
        ("top_p", 1.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("seed", 1 << 64),
        ("num_return_sequences", 0),
    ],
)
def test_bad_sampling_values_raise_at_once(name, value):
    with pytest.raises(ValueError, match=name):
        trtllm.SamplingConfig(**{name: value})
    with pytest.raises(ValueError, match=name):
        setattr(trtllm.SamplingConfig(), name, value)


def test_mistakes_raise():
    with pytest.raises(AttributeError, match="temprature"):
        trtllm.SamplingConfig().temprature = 0.5
    with pytest.raises(TypeError, match="stop_word"):
        request(stop_word=[[1]])
    with pytest.raises(TypeError, match="sampling_config must be a SamplingConfig"):
        request(sampling_config=trtllm.OutputConfig())


def test_cpu_info():
    info = _executor.cpu_info()
    assert info["kernels"]
    assert 1 <= info["threads"] <= os.cpu_count()
