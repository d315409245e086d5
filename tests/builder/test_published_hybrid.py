"""One real model of each family with recurrent layers, from the values of its config.json."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from builder.test_published_latent import save
from trtstack_builder import BuildOptions
from trtstack_builder.pipeline.build import preview_build
from trtstack_builder.pipeline.size import least_engine_bytes

FOLDER = Path(__file__).parent / "published" / "hybrid"
PUBLISHED = {path.stem: path for path in sorted(FOLDER.glob("*.json"))}


def cut_short(name, folder):
    """To a recurrent layer and one with attention, and Nemotron's experts."""
    fields = json.loads(PUBLISHED[name].read_text())
    text = fields.get("text_config", fields)
    text |= {"num_hidden_layers": 2, "full_attention_interval": 2, "full_attn_idxs": [1]}
    if "hybrid_override_pattern" in text:
        text |= {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3}
    return save(folder, fields)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_matrices_are_those_of_transformers(name, tmp_path):
    config = AutoConfig.from_pretrained(cut_short(name, tmp_path))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config.get_text_config())
    matrices = (p for n, p in model.named_parameters() if p.dim() > 1 and p.shape[1] > 1)
    options = BuildOptions(target="cuda", random_weights=True, tp_size=4)
    ours = preview_build(tmp_path, tmp_path / "engine", options).matrices
    assert sum(m.rows * m.columns for m in ours) == sum(p.numel() for p in matrices)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_random_weights_are_packed_for_cuda(name, tmp_path):
    """All is packed and laid out, but the engine's gigabytes are not written."""
    qformat = "nvfp4" if "Nemotron" in name else "fp8_block"
    options = BuildOptions(target="cuda", random_weights=True, tp_size=2, qformat=qformat)
    previewed = preview_build(cut_short(name, tmp_path), tmp_path / "engine", options)
    assert 1 <= least_engine_bytes(previewed) / previewed.stored_bytes < 1.05


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "lfm2"]
)
def test_a_config_that_omits_all_it_can_has_transformers_defaults(family, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 8}
    sizes |= {"intermediate_size": 32, "model_type": family}
    options = BuildOptions(random_weights=True)
    sparse = preview_build(save(tmp_path, sizes), tmp_path / "e", options)
    AutoConfig.from_pretrained(tmp_path).to_json_file(tmp_path / "config.json", use_diff=False)
    full = preview_build(tmp_path, tmp_path / "e", options)
    assert (sparse.dims, sparse.matrices) == (full.dims, full.matrices)
    for ours, theirs in zip(sparse.graph, full.graph, strict=True):
        assert repr(sorted(ours.attributes.items())) == repr(sorted(theirs.attributes.items()))
