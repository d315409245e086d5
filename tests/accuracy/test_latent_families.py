"""The families with latent attention on the CPU: against transformers, and against themselves."""

import json

import numpy as np
import pytest

from accuracy.comparison import engine_logits, random_ids, row_errors
from accuracy.test_families import PROMPT, TOLERANCE, worst_difference
from api.invariance import CHECKS, Workload
from cluster.restoring import check_restored
from support.checkpoints import edit_json, edit_tensors
from support.latent_configs import LATENT_CONFIGS
from support.marks import slow_but
from support.plans import operations_of, read_plan
from trtstack.quality import QualityOptions, build_engine
from trtstack_builder import BuildError, BuildOptions

SLOW = pytest.mark.slow
KINDS = ["deepseek_v3", "glm_moe_dsa", "deepseek_v4"]  # dense, indexed and compressed
ODD = {"num_attention_heads": 75, "num_key_value_heads": 75, "kv_lora_rank": 20}
ODD |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
VARIANTS = {
    "odd sizes": ("deepseek_v32", ODD | {"index_head_dim": 12, "index_n_heads": 70}),
    "mistral4 beside a tower": (
        "mistral3",
        {"text_config": LATENT_CONFIGS["mistral4"] | {"model_type": "mistral4"}},
    ),
    "published periods": (
        "deepseek_v4",
        {"compress_rate_hca": 128, "sliding_window": 128, "num_attention_heads": 4, "hc_mult": 3},
    ),
}


@pytest.mark.parametrize("ranks", slow_but([1, 2], 2))
@pytest.mark.parametrize("family", LATENT_CONFIGS)
def test_family(family, ranks, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    assert worst_difference(checkpoint, engine_for(checkpoint, tp_size=ranks)) < TOLERANCE


@pytest.mark.parametrize("variant", slow_but(VARIANTS, "odd sizes"))
def test_variant(variant, tiny_checkpoint, engine_for):
    family, settings = VARIANTS[variant]
    checkpoint = tiny_checkpoint(family, **settings)
    engine = engine_for(checkpoint, tp_size=2, tokens_per_block=16)
    assert worst_difference(checkpoint, engine, random_ids(300), 4) < TOLERANCE


@SLOW
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("deepseek_v32", {"index_topk": 25}),
        ("deepseek_v4", {"index_topk": 8}),
        ("deepseek_v4", {"sliding_window": 21}),
        ("deepseek_v4", {"swiglu_limit": 10.0}),
        ("deepseek_v4", {"hc_sinkhorn_iters": 1}),
    ],
)
def test_the_comparison_notices(family, fields, tiny_checkpoint, copy_of, engine_for):
    checkpoint = copy_of(usual := tiny_checkpoint(family))
    edit_json(checkpoint / "config.json", **fields)
    assert worst_difference(usual, engine_for(checkpoint), steps=1) > 10 * TOLERANCE


def test_a_token_leaves_only_its_latent_row(tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint("deepseek_v3"), dtype="bfloat16")
    [group] = read_plan(engine)["kv_groups"]
    assert (group["kind"], group["bytes_per_token"]) == ("latent", 2 * 576 * 2)
    [group] = read_plan(engine_for(tiny_checkpoint("deepseek_v3"), qformat="int4"))["kv_groups"]
    assert (group["dtype"], group["bytes_per_token"]) == ("float16", 2 * 576 * 2)


def test_inspect(trtstack, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint("deepseek_v4"), tp_size=2)
    status, text, error = trtstack("inspect", engine, "--plan")
    assert status == 0, error
    assert "latent, float32" in text and "top 2 by token id" in text
    assert "1 heads + rows of 512 in a window of 20 + rows of 512 for each 4 tokens" in text


@pytest.fixture(scope="module")
def workloads():
    return {}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("family", slow_but(KINDS, "deepseek_v4"))
def test_same_bits(family, check, workloads, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint(family), dtype="bfloat16")
    check(workloads.setdefault(engine, Workload(engine, (1, 30, 63, 97), max_tokens=8)))


def test_threads_that_share_a_long_context_give_the_same_bits(tiny_checkpoint, engine_for):
    workload = Workload(engine_for(tiny_checkpoint("deepseek_v3")), (600,), max_tokens=3)
    for threads in (1, 3):
        with workload.open(reuse=False, num_threads=threads) as executor:
            workload.check(executor)


@pytest.mark.parametrize("family", slow_but(KINDS, "deepseek_v4"))
def test_rows_come_back_from_a_tier(family, tiny_checkpoint, engine_for, tmp_path):
    """As a decode worker receives them, in a handoff."""
    workload = Workload(engine_for(tiny_checkpoint(family), tp_size=2), (100,), max_tokens=4)
    check_restored(workload, disk_cache_path=tmp_path)


@SLOW
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_quantized(family, tiny_checkpoint, engine_for, tmp_path):
    """So narrow a model is far off at four bits, but calibration must bring it nearer."""
    source, text = tiny_checkpoint(family), QualityOptions(calib_size=16, calib_max_seq_length=96)
    exact = engine_logits(engine_for(source), PROMPT)

    def error_of(engine):
        plan = read_plan(engine)
        grouped = (plan["weights"][op["weight"]] for op in operations_of(plan, "grouped_linear"))
        assert {weight["element"] for weight in grouped} == {"float32"}
        return np.median(row_errors(engine_logits(engine, PROMPT), exact))

    int8, int4 = (error_of(engine_for(source, qformat=qformat)) for qformat in ("int8", "int4"))
    calibrated = build_engine(source, tmp_path / "engine", BuildOptions(qformat="int4_awq"), text)
    assert 0 < int8 < 0.15 and int8 < error_of(calibrated.path) < int4 < 0.7


def test_kimi_k2_with_its_code_and_an_mtp_layer(tiny_checkpoint, copy_of, engine_for):
    checkpoint = copy_of(usual := tiny_checkpoint("deepseek_v3"))
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(checkpoint / "config.json", model_type="kimi_k2", auto_map=code)
    edit_tensors(checkpoint, lambda all: all.update({"model.layers.2.enorm.weight": np.ones(64)}))
    assert worst_difference(usual, engine_for(checkpoint), steps=1) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "fields", "options", "fault"),
    [
        ("deepseek_v3", {}, {"target": "tensorrt"}, "tensorrt target has no latent attention"),
        ("deepseek_v3", {}, {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ("deepseek_v3", {"kv_lora_rank": 128}, {"target": "cuda"}, "latent row is 192"),
        ("deepseek_v3", {"scoring_func": "softmax"}, {}, "scoring_func"),
        ("deepseek_v32", {"index_head_dim": 64}, {"target": "cuda"}, "index_head_dim is 64"),
        ("deepseek_v4", {"num_attention_heads": 8}, {"tp_size": 4}, "go to ranks 4 at a time"),
        ("deepseek_v4", {"compress_ratios": [0, 2, 4]}, {}, "compress_ratios"),
        ("deepseek_v4", {"scoring_func": "sigmoid"}, {}, "scoring_func"),
        ("glm_moe_dsa", {"index_topk_pattern": "SFF"}, {}, "first layer no indexer"),
        ("mistral4", {"n_group": 2}, {}, "topk_group"),
    ],
)
def test_refused_from_the_config_alone(family, fields, options, fault, tmp_path, engine_for):
    config = LATENT_CONFIGS[family] | {"model_type": family} | fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BuildError, match=fault):
        engine_for(tmp_path, **options)


def test_a_hash_table_must_name_experts(tiny_checkpoint, copy_of, engine_for):
    def spoil(tensors):
        next(array for name, array in tensors.items() if name.endswith("tid2eid"))[5, 0] = 6

    edit_tensors(checkpoint := copy_of(tiny_checkpoint("deepseek_v4")), spoil)
    with pytest.raises(BuildError, match="tid2eid holds ids that are not from 0 to 5"):
        engine_for(checkpoint)
