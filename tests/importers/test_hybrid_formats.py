"""Qwen's block FP8 and Nemotron's ModelOpt formats, whose matrices we take apart by rows."""

import json

import numpy as np
import pytest
import torch

from accuracy.comparison import (
    engine_logits,
    load_reference,
    random_ids,
    reference_logits,
    row_errors,
)
from importers.reference import FIXTURES, edit_tensors
from importers.test_block_formats import quantized_by_transformers
from support.checkpoints import edit_json
from support.plans import read_plan

IDS = random_ids(40)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def elements_by_name(engine):
    return {name: weight["element"] for name, weight in read_plan(engine)["weights"].items()}


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_moe", 1), ("qwen3_next", 2)])
def test_qwens_block_fp8(family, ranks, tiny_checkpoint, engine_for, tmp_path):
    def is_fp8(key):
        names = ("_proj.weight", "_qkv.weight", "_qkvz.weight", "_z.weight")
        return key.endswith(names) and "visual" not in key

    kept = ["lm_head", "in_proj_a", "in_proj_b", "in_proj_ba", "mlp.gate", "shared_expert_gate"]
    folder = tmp_path / "fp8"
    reference = quantized_by_transformers(
        tiny_checkpoint(family), folder, is_fp8, modules_to_not_convert=kept
    )
    engine = engine_for(folder, tp_size=ranks)
    elements = elements_by_name(engine)
    for name in ("0.linear_attn.in_proj_qkv", "0.linear_attn.in_proj_z", "1.self_attn.gate"):
        assert elements[f"model.layers.{name}.weight"] == "float8_e4m3"
    assert row_errors(engine_logits(engine, IDS), reference_logits(reference, IDS)).max() < 1e-4


def in_nvfp4(matrix, generator):
    """Random codes of the matrix's shape: ModelOpt's tensors, and what they stand for."""
    codes = torch.randint(16, matrix.shape, generator=generator)
    scales = torch.randint(8, 16, (len(matrix), matrix.shape[1] // 16), generator=generator)
    whole = matrix.std() / 32
    stored = {
        "weight": (codes[:, 0::2] | codes[:, 1::2] << 4).byte(),
        "weight_scale": scales.to(torch.float8_e4m3fn),
        "weight_scale_2": whole,
    }
    return stored, E2M1[codes & 7] * (1 - 2 * (codes >> 3)) * scales.repeat_interleave(
        16, 1
    ) * whole


def in_fp8(matrix, _):
    scale = matrix.abs().max() / 448
    codes = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


@pytest.mark.parametrize(
    ("fixture", "encode", "element"),
    [("modelopt_nvfp4", in_nvfp4, "nvfp4"), ("modelopt_fp8", in_fp8, "float8_e4m3")],
)
def test_nemotrons_modelopt(fixture, encode, element, tiny_checkpoint, copy_of, engine_for):
    """Its attention is left out, by the publisher's name for it."""
    folder, packed = copy_of(tiny_checkpoint("nemotron_h")), {}
    generator = torch.Generator().manual_seed(0)

    def decode(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight") and ".2.mi" not in key]:
            stored, tensors[key] = encode(tensors[key], generator)
            stored["input_scale"] = torch.tensor(0.05)
            packed.update({key.removesuffix("weight") + part: x for part, x in stored.items()})

    edit_tensors(folder, decode)
    wanted = reference_logits(load_reference(folder), IDS)
    edit_tensors(folder, lambda tensors: tensors.update(packed))
    scheme = json.loads((FIXTURES / fixture / "config.json").read_text())["quantization_config"]
    scheme["ignore"] = ["lm_head", "backbone.layers.2.mixer*"]
    scheme.pop("kv_cache_scheme", None)
    edit_json(folder / "config.json", quantization_config=scheme)
    engine = engine_for(folder, tp_size=2, dtype="float32")
    elements = elements_by_name(engine)
    for name in ("0.mixer.qkv", "0.mixer.gate", "1.mixer.experts.0.up_proj"):
        assert elements[f"model.layers.{name}.weight"] == element
    assert np.median(row_errors(engine_logits(engine, IDS), wanted)) < 0.03
