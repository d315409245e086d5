"""The many ways in which one model can be saved, and what travels with it."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from support.checkpoints import SMOLLM2, edit_json, edit_tensors
from support.plans import operations_of, read_constant, read_plan
from trtstack.engine import Engine
from trtstack_builder.checkpoint.source import locate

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


def test_eos_ids_are_joined_from_all_three_places(with_tokenizer, build):
    edit_json(with_tokenizer / "config.json", eos_token_id=2)
    edit_json(with_tokenizer / "generation_config.json", eos_token_id=[5, 2, 50256])
    edit_json(with_tokenizer / "tokenizer_config.json", eos_token={"content": "</s>"})
    result = build(with_tokenizer)
    assert Engine.open(result.path).eos_token_ids == [2, 5, 7]
    assert ["50256" in notice for notice in result.notices] == [True]


def test_template_and_special_tokens_travel(with_tokenizer, build):
    edit_json(with_tokenizer / "tokenizer_config.json", chat_template="{{ 'é' }}", eos_token=None)
    (with_tokenizer / "special_tokens_map.json").write_text(
        '{"eos_token": "</s>", "bos_token": "a"}'
    )
    engine = build(with_tokenizer).path
    settings = json.loads((engine / "tokenizer_config.json").read_text())
    assert settings == {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ 'é' }}"}
    assert Engine.open(engine).eos_token_ids == [7]


def test_template_files_travel(with_tokenizer, build):
    (with_tokenizer / "chat_template.jinja").write_text("plain")
    (with_tokenizer / "additional_chat_templates").mkdir()
    (with_tokenizer / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    engine = build(with_tokenizer).path
    assert (engine / "chat_template.jinja").read_text() == "plain"
    listed = json.loads((engine / "tokenizer_config.json").read_text())["chat_template"]
    assert {t["name"]: t["template"] for t in listed} == {"default": "plain", "tool_use": "tools"}


def test_a_model_with_no_tokenizer_builds_with_a_notice(tiny_llama, build):
    result = build(tiny_llama)
    assert sorted(path.name for path in result.path.iterdir()) == ["config.json", "rank0.engine"]
    assert ["token ids only" in notice for notice in result.notices] == [True]


def test_a_checkpoints_code_is_never_run(config_only, build):
    model = config_only(auto_map={"AutoModelForCausalLM": "modeling.Custom"})
    (model / "modeling.py").write_text("raise SystemExit('the code ran')")
    assert any("never run" in notice for notice in build(model, random_weights=True).notices)


@pytest.mark.slow  # it goes to the hub each time
def test_the_hub_is_asked_for_no_weights_until_they_are_needed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source = locate(SMOLLM2, "main")
    assert source.folder.is_relative_to(tmp_path) and len(source.commit) == 40
    assert sorted(path.name for path in source.folder.iterdir()) == [
        "config.json",
        "generation_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
