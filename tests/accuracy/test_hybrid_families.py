"""The families with recurrent layers on the CPU: against transformers, and against themselves."""

import json

import numpy as np
import pytest

import trtstack.executor as trtllm
from accuracy.comparison import engine_logits, random_ids, row_errors
from accuracy.test_families import PROMPT, TOLERANCE, worst_difference
from api.executor_helpers import complete, open_executor
from api.invariance import HYBRID_CHECKS, Workload
from cluster.restoring import check_restored
from support.checkpoints import edit_json, edit_tensors
from support.hybrid_configs import HYBRID_CONFIGS
from support.marks import slow_but
from support.plans import operations_of, read_plan
from trtstack import _executor
from trtstack.quality import QualityOptions, build_engine
from trtstack_builder import BuildError, BuildOptions

SLOW = pytest.mark.slow
KINDS = ["qwen3_next", "nemotron_h", "lfm2"]  # Gated DeltaNet, Mamba2, and a convolution alone
QWEN3_5 = HYBRID_CONFIGS["qwen3_5"]["text_config"]
VARIANTS = {
    "qwen3_5 alone, with biases and three taps": (
        "qwen3_5_text",
        QWEN3_5 | {"attention_bias": True, "linear_conv_kernel_dim": 3, "linear_key_head_dim": 48},
    ),
    "latent experts with biases": ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True}),
    "lfm2 with biases": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", HYBRID_CONFIGS)
def test_family(family, ranks, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    engine = engine_for(checkpoint, tp_size=ranks)
    assert worst_difference(checkpoint, engine) < TOLERANCE
    kinds = {op["op"] for op in read_plan(engine)["operations"]}
    assert not kinds & {"elementwise", "columns"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, tiny_checkpoint, engine_for):
    family, settings = VARIANTS[variant]
    checkpoint = tiny_checkpoint(family, **settings)
    assert worst_difference(checkpoint, engine_for(checkpoint, tp_size=2), steps=4) < TOLERANCE


@pytest.mark.parametrize("family", slow_but(HYBRID_CONFIGS, "qwen3_5"))
def test_a_prompt_of_thousands_of_tokens(family, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    assert worst_difference(checkpoint, engine_for(checkpoint), random_ids(4000), 4) < TOLERANCE


@pytest.mark.parametrize("family", KINDS[:2])
def test_the_comparison_notices_a_slightly_faster_decay(
    family, tiny_checkpoint, copy_of, engine_for
):
    def hasten(tensors):
        for name in (name for name in tensors if name.endswith("A_log")):
            tensors[name] += 0.05

    edit_tensors(checkpoint := copy_of(usual := tiny_checkpoint(family)), hasten)
    assert worst_difference(usual, engine_for(checkpoint), steps=1) > 10 * TOLERANCE


@pytest.mark.parametrize("family", KINDS[:2])
def test_every_kernel_set(family, tiny_checkpoint, engine_for, monkeypatch):
    """The tuned ones give the same bits."""
    engine = engine_for(tiny_checkpoint(family))
    fastest = engine_logits(engine, PROMPT)
    monkeypatch.setenv("TRTSTACK_CPU_KERNELS", "portable")
    assert np.abs(engine_logits(engine, PROMPT) - fastest).max() < TOLERANCE
    monkeypatch.delenv("TRTSTACK_CPU_KERNELS")
    if _executor.cpu_info()["kernels"].startswith(("avx512", "amx")):
        monkeypatch.setenv("TRTSTACK_CPU_KERNELS", "avx2")
        assert np.array_equal(engine_logits(engine, PROMPT), fastest)


@pytest.fixture(scope="module")
def workloads():
    return {}


@pytest.mark.parametrize("check", HYBRID_CHECKS)
@pytest.mark.parametrize("family", slow_but(KINDS, "qwen3_next"))
def test_same_bits(family, check, workloads, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint(family), dtype="bfloat16", tp_size=1 + (family == "lfm2"))
    check(workloads.setdefault(engine, Workload(engine, (1, 30, 63, 97), max_tokens=8)))


def test_threads_give_the_same_bits(tiny_checkpoint, engine_for):
    workload = Workload(engine_for(tiny_checkpoint("nemotron_h")), (100,), max_tokens=3)
    for threads in (1, 3):
        with workload.open(reuse=False, num_threads=threads) as executor:
            workload.check(executor)


@pytest.mark.parametrize("ranks", [1, 2])
def test_state_comes_back_from_a_tier(ranks, tiny_checkpoint, engine_for, tmp_path):
    engine = engine_for(tiny_checkpoint("qwen3_next"), tp_size=ranks)
    check_restored(Workload(engine, (100,), max_tokens=4), disk_cache_path=tmp_path)


def test_a_next_turn_starts_from_the_last_within_the_budget(tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint("qwen3_next"))
    cache = trtllm.KvCacheConfig(state_cache_size=3 * read_plan(engine)["state_bytes"] + 1)
    wanted = trtllm.OutputConfig(return_log_probs=True)
    with open_executor(engine, kv_cache_config=cache, max_batch_size=2) as executor:
        [history] = complete(executor, random_ids(50), 90).output_token_ids
        warm, cold = (
            complete(executor, [*history, 1, 2], 3, output_config=wanted, cache_salt=salt)
            for salt in (None, "cold")
        )
        executor.shutdown()
        stats = executor.get_latest_iteration_stats()[-1].kv_cache_stats
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (128, 0)
    assert warm.log_probs == cold.log_probs
    assert (stats.max_num_state_slots, stats.used_num_state_slots) == (2 + 3, 0)


@pytest.mark.parametrize(
    ("family", "settings", "fault"),
    [
        ("lfm2", {"state_cache_size": 100}, "but one snapshot needs"),
        ("lfm2", {"state_cache_size": 1 << 50}, "there is room for only"),
        ("lfm2", {"enable_partial_reuse": True}, "enable_partial_reuse is not supported"),
        ("qwen3", {"state_cache_size": 1 << 20}, "for a model with recurrent layers"),
    ],
)
def test_a_cache_that_cannot_be_had(family, settings, fault, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint(family))
    with pytest.raises(ValueError, match=fault):
        open_executor(engine, kv_cache_config=trtllm.KvCacheConfig(**settings))


@SLOW
@pytest.mark.parametrize("qformat", ["int8", "int4_awq", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("family", KINDS)
def test_quantized(family, qformat, tiny_checkpoint, engine_for, tmp_path):
    source = tiny_checkpoint(family)
    options = BuildOptions(qformat=qformat, max_seq_len=128, tp_size=2, kv_cache_dtype="fp8")
    engine = build_engine(source, tmp_path / "engine", options, QualityOptions()).path
    plan = read_plan(engine)
    rates = {op["rates"] for op in plan["operations"] if op["op"] == "scan"}
    weights = [op["weight"] for op in operations_of(plan, "linear") if op["output"] in rates]
    assert [plan["weights"][name]["element"] for name in weights] == ["float32"] * len(rates)
    errors = row_errors(engine_logits(engine, PROMPT), engine_logits(engine_for(source), PROMPT))
    assert 0 < np.median(errors) < (0.15 if qformat == "int8" else 0.7)


def test_nemotron_with_its_code_and_mtp_layers(tiny_checkpoint, copy_of, engine_for):
    checkpoint = copy_of(usual := tiny_checkpoint("nemotron_h"))
    code = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    fields = {"auto_map": code, "hybrid_override_pattern": "ME*-M"}
    edit_json(checkpoint / "config.json", remove=["layers_block_type"], **fields)
    edit_tensors(checkpoint, lambda all: all.update({"mtp.layers.0.enorm.weight": np.ones(64)}))
    assert worst_difference(usual, engine_for(checkpoint), steps=1) < TOLERANCE


def test_inspect_and_the_profile_know_the_state(tiny_checkpoint, engine_for, trtstack, tmp_path):
    engine = engine_for(tiny_checkpoint("nemotron_h"))
    status, output, _ = trtstack("inspect", engine, "--plan")
    state_bytes = 2 * 4 * (128 * 192 + 3 * (192 + 2 * 256))
    assert status == 0 and f"{state_bytes:,} bytes a sequence" in output
    assert "mamba2, 4 heads of 128 x 48" in output and "gated relu2" not in output
    load = ("--input-len", 8, "--output-len", 3, "--requests", 1)
    status, output, _ = trtstack("bench", engine, *load, "--profile", tmp_path / "trace.json")
    assert status == 0 and "scan" in output


@pytest.mark.parametrize(
    ("family", "fields", "options", "fault"),
    [
        ("lfm2", {}, {"target": "tensorrt"}, "tensorrt target has no recurrent layers"),
        ("lfm2", {"conv_L_cache": 7}, {}, "conv_L_cache = 7"),
        ("lfm2", {"full_attn_idxs": []}, {}, "at least one layer must have attention"),
        ("qwen3_next", {"linear_key_head_dim": 64}, {"target": "cuda"}, "key size is 64"),
        ("qwen3_next", {"linear_value_head_dim": 24}, {}, "must be a multiple of 16"),
        ("qwen3_next", {"attn_output_gate": False}, {}, "attn_output_gate"),
        ("qwen3_next", {"num_attention_heads": 4}, {"tp_size": 4}, "2 groups of recurrent heads"),
        ("nemotron_h", {"time_step_limit": [0, 5]}, {}, "time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, {}, "X is no kind of layer"),
        ("nemotron_h", {"use_bias": True}, {}, "use_bias"),
    ],
)
def test_refused_from_the_config_alone(family, fields, options, fault, tmp_path, engine_for):
    config = HYBRID_CONFIGS[family] | {"model_type": family} | fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BuildError, match=fault):
        engine_for(tmp_path, **options)
