"""The published checkpoints with real text for them: whole, or cut down so that they travel."""

import json
from dataclasses import dataclass
from pathlib import Path

from support.checkpoints import GPT2, SMOLLM2

ROOT = Path(__file__).parents[2]
MODELS = {"smollm2": SMOLLM2, "gpt2": GPT2}
FORMATS = {
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"dtype": "float16", "qformat": "fp8", "kv_cache_dtype": "fp8"},
    "int8": {"dtype": "float16", "qformat": "int8"},
    "int4": {"dtype": "float16", "qformat": "int4"},
    "int4_awq": {"dtype": "float16", "qformat": "int4_awq"},
}
TEXT_TOKENS = 384
_CUT_FOLDER = ROOT / "build" / "gpu-check" / "bundle" / "models"
_CUT_LAYERS = {"smollm2": 3, "gpt2": 2}
_CUT_VOCABULARY = 1024


@dataclass(frozen=True)
class RealModel:
    checkpoint: str | Path
    ids: list[int]  # TEXT_TOKENS of English


def whole_model(name):
    from transformers import AutoTokenizer

    text = " ".join((ROOT / "LICENSE").read_text().split())
    start = text.index("Subject to the terms")
    ids = AutoTokenizer.from_pretrained(MODELS[name]).encode(text[start : start + 8 * TEXT_TOKENS])
    return RealModel(MODELS[name], ids[:TEXT_TOKENS])


def model_at_hand(name):
    """The cut one where `make gpu-check` has unpacked a bundle, and otherwise the whole."""
    folder = _CUT_FOLDER / name
    return cut_model(folder) if folder.exists() else whole_model(name)


def cut_model(folder):
    return RealModel(folder, json.loads((folder / "text.json").read_text()))


def save_cut_checkpoint(name, folder):
    """Keeps the first layers, and of the vocabulary the text's tokens and the commonest others."""
    import torch
    from transformers import AutoModelForCausalLM

    whole = whole_model(name)
    model = AutoModelForCausalLM.from_pretrained(
        whole.checkpoint, num_hidden_layers=_CUT_LAYERS[name], dtype=torch.bfloat16
    )
    # BPE numbers its merges by frequency, after the single bytes.
    kept = list(dict.fromkeys([*whole.ids, *range(256, 256 + _CUT_VOCABULARY)]))[:_CUT_VOCABULARY]
    rows = model.get_input_embeddings().weight.detach()[kept]
    model.resize_token_embeddings(len(kept)).weight.data.copy_(rows)
    for config in (model.config, model.generation_config):
        config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    model.save_pretrained(folder)
    (folder / "text.json").write_text(json.dumps([kept.index(token) for token in whole.ids]))
