"""LoRA adapters on the cuda target."""

import pytest

import trtstack.executor as trtllm
from accuracy.cuda_reference import LIMITS
from adapters.running import PROMPT, relative_error, run_together
from adapters.test_caches import check_neighbours_change_nothing
from api.executor_helpers import open_executor
from support.adapters import ALL, STACKS, save_adapter

SLOW = pytest.mark.slow
NARROW = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
EXPERTS = {"num_hidden_layers": 1, "mlp_only_layers": [], "moe_intermediate_size": 128}
DORA = {"target_modules": ["q_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]}
DORA |= {"use_dora": True, "r": 20}
SHORT = PROMPT[:18]


def two_adapters(checkpoint, folder, first=ALL, second=DORA):
    return [
        save_adapter(folder / "a", checkpoint, **first),
        save_adapter(folder / "b", checkpoint, **second),
    ]


def errors_of(engine, checkpoint, adapters):
    """With none, and then with each. Decoding runs in a graph once all three prompts are in."""
    with open_executor(engine) as executor:
        results = run_together(executor, [None, *adapters], SHORT, 3)
    pairs = zip(results, [None, *adapters], strict=True)
    errors = [relative_error(result, checkpoint, adapter) for result, adapter in pairs]
    for result, error in zip(results[1:], errors[1:], strict=True):
        assert relative_error(result, checkpoint, None) > 2 * error, errors
    return errors


def test_against_peft(card, tiny_checkpoint, engine_for, tmp_path):
    checkpoint = tiny_checkpoint("llama", **NARROW)
    engine = engine_for(checkpoint, **LIMITS, dtype="float16")
    assert max(errors_of(engine, checkpoint, two_adapters(checkpoint, tmp_path))) < 1e-2


@SLOW
def test_two_ranks(ranks, tiny_checkpoint, engine_for, tmp_path):
    checkpoint = tiny_checkpoint("llama", **NARROW, mlp_bias=True)
    engine = engine_for(checkpoint, **LIMITS, dtype="float16", tp_size=2)
    assert max(errors_of(engine, checkpoint, two_adapters(checkpoint, tmp_path))) < 1e-2


@SLOW
@pytest.mark.parametrize("qformat", ["fp8", "int8"])
def test_quantized(qformat, card, tiny_checkpoint, engine_for, tmp_path):
    """In fp8, the kernel before a product may leave its input in FP8 alone."""
    checkpoint = tiny_checkpoint("llama", **NARROW)
    engine = engine_for(checkpoint, **LIMITS, dtype="bfloat16", qformat=qformat)
    adapters = two_adapters(checkpoint, tmp_path)
    plain, *adapted = errors_of(engine, checkpoint, adapters)
    assert max(adapted) < 1.5 * plain
    check_neighbours_change_nothing(engine, adapters, SHORT, max_num_tokens=29)


@SLOW
@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("qwen3_moe", EXPERTS, {}),
        ("qwen3_moe", EXPERTS, {"qformat": "fp8_block", "fp8_expert_inputs": True}),
        ("gpt_oss", {"num_hidden_layers": 1}, {}),
        ("llama4_text", {"num_hidden_layers": 1, "moe_layers": [0]}, {}),
        ("nemotron_h", {"hybrid_override_pattern": "E*"}, {}),
    ],
    ids=str,
)
def test_experts(family, sizes, options, card, tiny_checkpoint, engine_for, tmp_path):
    checkpoint = tiny_checkpoint(family, **sizes)
    engine = engine_for(checkpoint, **LIMITS, dtype="float16", **options)
    first = "experts.up_proj" if family == "nemotron_h" else "experts.gate_up_proj"
    kinds = [{"target_modules": [], "target_parameters": [first], "lora_alpha": 16}]
    kinds.append(kinds[0] | {"target_parameters": STACKS["target_parameters"][1:], "r": 17})
    kinds[1]["lora_alpha"] = 80
    adapters = two_adapters(checkpoint, tmp_path, *kinds)
    plain, *adapted = errors_of(engine, checkpoint, adapters)
    assert max(adapted) < max(1e-2, 1.5 * plain)
    check_neighbours_change_nothing(engine, adapters, SHORT[:5], max_num_tokens=17)


@SLOW
def test_a_pool_that_is_sized_comes_before_the_kv_cache(emulate, tiny_checkpoint, engine_for):
    emulate(sm=90, memory_mb=256)
    engine = engine_for(tiny_checkpoint("llama", **NARROW), **LIMITS, dtype="float16")
    blocks = []
    for cache in (None, trtllm.PeftCacheConfig(device_cache_percent=0.9)):
        with open_executor(engine, peft_cache_config=cache) as executor:
            run_together(executor, [None], [1], 1)
            blocks.append(executor.get_latest_iteration_stats()[-1].kv_cache_stats.max_num_blocks)
    assert blocks[1] < blocks[0]
