"""The many ways in which one model can be saved, and what travels with it."""

import numpy as np
import pytest
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from accuracy.comparison import engine_logits, reference_logits
from support.checkpoints import edit_json, edit_tensors
from support.plans import operations_of, read_constant, read_plan
from trtstack.engine import Engine

INDEX = "model.safetensors.index.json"
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}


def engine_bytes(engine_dir):
    return (engine_dir / "rank0.engine").read_bytes()


@pytest.fixture
def with_tokenizer(tiny_llama, copy_of):
    folder = copy_of(tiny_llama)
    Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "</s>": 7}, "a")).save(
        str(folder / "tokenizer.json")
    )
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        {"rope_theta": 2000.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2000.0}},
        {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_theta": 500000.0, "rope_scaling": {"type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}},
        {"head_dim": 32},
    ],
    ids=str,
)
def test_rope_frequencies_match_transformers(fields, config_only, build):
    model = config_only(**fields)
    engine = build(model, random_weights=True).path
    rope = operations_of(read_plan(engine), "attention")[0]["rope"]
    expected = LlamaRotaryEmbedding(AutoConfig.from_pretrained(model)).inv_freq.numpy()
    np.testing.assert_allclose(read_constant(engine, rope["inverse_frequencies"]), expected, 1e-6)


def test_shards_give_the_same_engine(tiny_checkpoint, tiny_llama, engine_for):
    sharded = tiny_checkpoint("llama", max_shard_size="1MB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert engine_bytes(engine_for(sharded)) == engine_bytes(engine_for(tiny_llama))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_namings_and_saved_masks(prefix, tiny_gpt2, copy_of, build, engine_for):
    def rename(tensors):
        for name in list(tensors):
            tensors[prefix + name.removeprefix("transformer.")] = tensors.pop(name)
        tensors[f"{prefix}h.0.attn.bias"] = np.ones((1, 1, 8, 8), bool)
        tensors[f"{prefix}h.0.attn.masked_bias"] = np.array(-1e4, np.float32)

    edit_tensors(folder := copy_of(tiny_gpt2), rename)
    assert engine_bytes(build(folder).path) == engine_bytes(engine_for(tiny_gpt2))


@pytest.mark.parametrize("take", [dict.get, dict.pop], ids=["both names", "the head's name"])
def test_a_tied_matrix_may_be_stored_as_the_head(take, tiny_llama, copy_of, build, engine_for):
    def store_head(tensors):
        tensors["lm_head.weight"] = take(tensors, "model.embed_tokens.weight").copy()

    edit_tensors(folder := copy_of(tiny_llama), store_head)
    assert engine_bytes(build(folder).path) == engine_bytes(engine_for(tiny_llama))


def test_files_saved_on_windows_read_like_clean_ones(with_tokenizer, build):
    (with_tokenizer / "chat_template.jinja").write_text("{{ a }}\n{{ b }}")
    clean = Engine.open(build(with_tokenizer).path).config
    for path in [*with_tokenizer.glob("*.json"), with_tokenizer / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Engine.open(build(with_tokenizer).path).config == clean


def test_a_tied_head_that_differs_is_used(tiny_llama, copy_of, build):
    head = np.random.default_rng(0).normal(0, 0.1, (300, 256)).astype(np.float32)
    edit_tensors(folder := copy_of(tiny_llama), lambda t: t.update({"lm_head.weight": head}))
    result, ids = build(folder), [5, 6, 7]
    wanted = reference_logits(AutoModelForCausalLM.from_pretrained(folder), ids)
    np.testing.assert_allclose(engine_logits(result.path, ids), wanted, atol=1e-3)
    assert any("using both" in notice for notice in result.notices)


def with_stale_index(folder):
    (folder / INDEX).write_text('{"weight_map": {"a": "model-00001-of-00002.safetensors"}}')


def renamed(folder):
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    (folder / "adapter_model.safetensors").touch()
    (folder / "._gptq_model-4bit-128g.safetensors").touch()


def named_in_the_config(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    (folder / "model.safetensors").touch()
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def with_stale_settings(folder):
    (folder / "quantize_config.json").write_text('{"bits": 4}')


def pruned(folder):
    settings = {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}
    edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize(
    "change", [with_stale_index, renamed, named_in_the_config, with_stale_settings, pruned]
)
def test_other_arrangements_of_files(change, tiny_llama, copy_of, build, engine_for):
    change(folder := copy_of(tiny_llama))
    assert engine_bytes(build(folder).path) == engine_bytes(engine_for(tiny_llama))


def test_an_adapter_is_not_passed_over_in_silence(config_only, build, refusal):
    ((folder := config_only()) / "adapter_config.json").write_text("{}")
    assert any("not applied" in notice for notice in build(folder, random_weights=True).notices)
    (folder / "config.json").unlink()
    assert "cannot be merged: peft_type" in refusal(folder)


def test_two_files_of_other_names_are_not_guessed_between(config_only, refusal):
    folder = config_only()
    for name in ("a.safetensors", "b.safetensors"):
        (folder / name).touch()
    assert "but a.safetensors, b.safetensors: keep the one" in refusal(folder)


def test_a_model_with_no_tokenizer_builds_with_a_notice(tiny_llama, build):
    result = build(tiny_llama)
    assert sorted(path.name for path in result.path.iterdir()) == ["config.json", "rank0.engine"]
    assert ["token ids only" in notice for notice in result.notices] == [True]


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_checkpoints_code_is_never_run(family, config_only, build, refusal):
    model = config_only(family, auto_map={"AutoModelForCausalLM": "modeling.Custom"})
    (model / "modeling.py").write_text("raise SystemExit('the code ran')")
    assert "trtstack build --ignore-model-code" in refusal(model, random_weights=True)
    notices = build(model, random_weights=True, ignore_model_code=True).notices
    assert any("never run" in notice for notice in notices)


@pytest.mark.parametrize(
    ("family", "auto_map"),
    [
        ("phi3", {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}),
        ("phi3", {"AutoModelForCausalLM": "microsoft/Phi-4-mini--modeling_phi3.Phi3ForCausalLM"}),
        ("llama", {"AutoModelForSequenceClassification": "modeling.Reward"}),
    ],
)
def test_code_that_changes_nothing_is_no_obstacle(family, auto_map, config_only, build):
    notices = build(config_only(family, auto_map=auto_map), random_weights=True).notices
    assert not any("auto_map" in notice for notice in notices)
