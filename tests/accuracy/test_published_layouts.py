"""gpt-oss, Gemma 4, Llama 4 and MiniMax M2: their published forms, and what only they have."""

import json

import numpy as np
import pytest
from safetensors import safe_open

from accuracy.comparison import engine_logits, random_ids, row_errors
from accuracy.test_families import TOLERANCE, worst_difference
from api import invariance
from support.checkpoints import TINY_CONFIGS, edit_json, edit_tensors
from support.marks import slow_but
from support.plans import operations_of, read_plan
from trtstack.engine import Engine
from trtstack_builder import BuildError, BuildOptions, build_engine

SLOW = pytest.mark.slow
FAMILIES = ("gpt_oss", "gemma4", "gemma4_text", "llama4_text", "minimax_m2")
IDS = random_ids(100)
GEMMA4 = TINY_CONFIGS["gemma4"]["text_config"]
DENSE_GEMMA4 = {name: GEMMA4[name] for name in GEMMA4.keys() - {"enable_moe_block"}}
LLAMA4_VISION = dict.fromkeys(("hidden_size", "vision_output_dim"), 16) | {
    "intermediate_size": 64,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
}
SCOUT_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "gemma4 12B": ("gemma4_unified", {"text_config": DENSE_GEMMA4}),
    "gemma4 12B's text model": ("gemma4_unified_text", DENSE_GEMMA4),
    "gemma4 with everything at once": (
        "gemma4_text",
        {"attention_k_eq_v": True, "attention_bias": True, "rms_norm_eps": 0.05}
        | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "llama4 beside its vision tower": (
        "llama4",
        {"text_config": TINY_CONFIGS["llama4_text"], "vision_config": LLAMA4_VISION},
    ),
    "llama4 as Maverick is": (
        "llama4_text",
        {"moe_layers": None, "interleave_moe_layer_step": 2, "use_qk_norm": False},
    ),
    "llama4 with Scout's RoPE, two experts and a chunk that ends within a block": (
        "llama4_text",
        {"rope_scaling": SCOUT_ROPE, "num_experts_per_tok": 2, "attention_chunk_size": 21},
    ),
    "llama4 with no experts or temperature": (
        "llama4_text",
        {"moe_layers": [], "attn_temperature_tuning": False, "attention_bias": True},
    ),
}


def rank_file(engine):
    return (engine / "rank0.engine").read_bytes()


@SLOW
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(variant, tiny_checkpoint, engine_for):
    family, settings = VARIANTS[variant]
    checkpoint = tiny_checkpoint(family, **settings)
    assert worst_difference(checkpoint, engine_for(checkpoint, tp_size=2)) < TOLERANCE


@SLOW
@pytest.mark.parametrize("family", FAMILIES)
def test_four_ranks_share_kv_heads_and_split_experts_by_width(family, tiny_checkpoint, engine_for):
    checkpoint, split = (
        tiny_checkpoint(family),
        {} if family == "gemma4_text" else {"moe_tp_size": 2},
    )
    assert worst_difference(checkpoint, engine_for(checkpoint, tp_size=4, **split)) < TOLERANCE


@pytest.mark.parametrize("family", slow_but(FAMILIES, "gpt_oss"))
def test_two_ranks_reuse_prefixes_past_a_window(family, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint(family), tp_size=2)
    invariance.check_generated_tokens_as_prompt(invariance.Workload(engine, (63, 150), 6))


@pytest.mark.parametrize(
    ("family", "name", "shape"),
    [
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", [5, 96, 128]),
        ("llama4_text", "model.layers.0.feed_forward.experts.down_proj", [4, 64, 128]),
        ("gemma4", "model.language_model.layers.0.experts.down_proj", [5, 128, 32]),
        ("minimax_m2", "model.layers.0.block_sparse_moe.experts.5.w2.weight", [128, 64]),
        ("minimax_m2", "model.layers.0.block_sparse_moe.e_score_correction_bias", [6]),
    ],
)
def test_the_tiny_models_are_stored_as_published(family, name, shape, tiny_checkpoint):
    with safe_open(tiny_checkpoint(family) / "model.safetensors", "numpy") as file:
        assert file.get_slice(name).get_shape() == shape


def test_gemma4_as_its_publisher_spells_it(tiny_checkpoint, copy_of, engine_for):
    """With two fields for the global heads, towers, and K and V in layers that never use them."""
    folder = copy_of(saved := tiny_checkpoint("gemma4_text"))
    text = json.loads((folder / "config.json").read_text()) | {"global_head_dim": 128}
    del text["per_layer_config"], text["architectures"]
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))

    def publish(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.layers.3.self_attn.{name}.weight"] = np.ones(2, np.float32)
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for tower in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
            tensors[f"model.{tower}.weight"] = np.ones(2, np.float32)

    edit_tensors(folder, publish)
    engines = engine_for(folder), engine_for(saved)
    plans = [read_plan(engine) for engine in engines]
    end = min(plan.pop("sources")["offset"] for plan in plans)  # which has the tensors' names
    assert plans[0] == plans[1]
    assert rank_file(engines[0])[:end] == rank_file(engines[1])[:end]


def test_llama4_as_it_was_first_published(tiny_checkpoint, copy_of, engine_for):
    folder = copy_of(saved := tiny_checkpoint("llama4_text"))
    fields = {"attn_temperature_tuning": 4, "no_rope_layers": []}
    edit_json(folder / "config.json", remove=["layer_types"], **fields)
    assert rank_file(engine_for(folder)) == rank_file(engine_for(saved))


@SLOW
def test_scouts_ten_million_positions_need_no_flag(tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint("llama4_text", max_position_embeddings=10485760)
    assert worst_difference(checkpoint, engine_for(checkpoint), steps=2) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "fields", "options", "cause"),
    [
        ("gpt_oss", {"head_dim": 128}, {"target": "cuda"}, "supports 64 with attention sinks"),
        ("llama4_text", {"attention_chunk_size": 40}, {"target": "cuda"}, "attention_chunk_size"),
        (
            "gemma4_text",
            {"num_attention_heads": 6, "num_key_value_heads": 3, "attention_k_eq_v": True}
            | {"num_global_key_value_heads": 2},
            {"tp_size": 2},
            "parts of several groups of 3 heads",
        ),
    ],
)
def test_what_cannot_run_is_refused_from_the_config(family, fields, options, cause, tmp_path):
    config = TINY_CONFIGS[family] | {"model_type": family} | fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BuildError, match=cause):
        build_engine(tmp_path, tmp_path / "engine", BuildOptions(**options))


def test_gpt_oss_ends_at_an_answer_or_a_call(tiny_checkpoint, copy_of, engine_for):
    """config.json has only <|return|>. generation_config.json adds <|endoftext|> and <|call|>."""
    folder = copy_of(tiny_checkpoint("gpt_oss"))
    edit_json(folder / "config.json", eos_token_id=202)
    edit_json(folder / "generation_config.json", eos_token_id=[202, 199, 212])
    assert list(Engine.open(engine_for(folder)).eos_token_ids) == [202, 199, 212]


def test_layers_that_share_kv_take_no_cache(tiny_checkpoint, engine_for):
    plan = read_plan(engine_for(tiny_checkpoint("gemma4_text"), kv_cache_dtype="fp8"))
    assert [(group["num_layers"], group["head_size"]) for group in plan["kv_groups"]] == [
        (1, 128),
        (1, 64),
    ]
    fields = ("kv_group", "kv_layer", "k_scale", "v_scale")
    slots = [[op[name] for name in fields] for op in operations_of(plan, "attention")]
    assert slots[2:] == slots[:2]


@SLOW
@pytest.mark.parametrize(("kv_cache_dtype", "bound"), [("fp8", 0.2), ("int8", 0.05)])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_8_bit_cache(family, kv_cache_dtype, bound, tiny_checkpoint, engine_for):
    checkpoint = tiny_checkpoint(family)
    narrow = engine_logits(engine_for(checkpoint, kv_cache_dtype=kv_cache_dtype), IDS)
    assert 0 < np.median(row_errors(narrow, engine_logits(engine_for(checkpoint), IDS))) < bound


@SLOW
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt_oss", {"swiglu_limit": 1.6}),
        ("gpt_oss", {"swiglu_alpha": 1.5}),
        ("gpt_oss", {"sliding_window": 41}),
        ("llama4_text", {"attention_chunk_size": 65}),
        ("llama4_text", {"floor_scale": 21}),
        ("llama4_text", {"use_qk_norm": False}),
        ("gemma4_text", {"sliding_window": 41}),
        ("minimax_m2", {"rope_parameters": {"rope_theta": 5e6, "partial_rotary_factor": 1}}),
    ],
)
def test_a_small_mistake_would_show(family, fields, tiny_checkpoint, copy_of, engine_for):
    edit_json((wrong := copy_of(right := tiny_checkpoint(family))) / "config.json", **fields)
    assert worst_difference(right, engine_for(wrong)) > 20 * TOLERANCE


@pytest.fixture(scope="module", params=slow_but(FAMILIES, "llama4_text", "gemma4_text"))
def workload(request, tiny_checkpoint, engine_for):
    engine = engine_for(tiny_checkpoint(request.param), qformat="int4")
    return invariance.Workload(engine, prompt_lengths=(1, 30, 63, 150))


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(check, marks=() if "partial_blocks" in check.__name__ else SLOW)
        for check in invariance.CHECKS
    ],
    ids=lambda check: check.__name__,
)
def test_same_request_same_bits(check, workload):
    check(workload)
