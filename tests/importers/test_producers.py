"""Checkpoints that real producers wrote, against those producers' own dequantized models."""

import json
import subprocess
import sys

import numpy as np
import pytest

from accuracy.comparison import engine_logits
from api.invariance import CHECKS, Workload, check_batched
from importers.reference import (
    FIXTURES,
    KV_SCALES,
    NAMES,
    edit_tensors,
    expected,
    ids_of,
    imported_weights,
    relative_error,
    rounded_logits,
    shrink_scales,
)
from support.checkpoints import edit_json
from support.plans import read_plan
from trtstack.engine import Engine
from trtstack_builder import BuildOptions, build_engine

INT8_INPUT_BOUND = 0.03  # eight products in a row, on inputs that are rounded by about 0.6%


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_the_producers(name):
    weights, produced = imported_weights(FIXTURES / name), expected(name)
    assert len(weights) == (13 if name == "compressed_w4a16" else 14)  # it leaves one layer out
    bound = 1e-3 if name == "gptqmodel_act_order" else 1e-6  # that one dequantizes in float16
    for layer, weight in weights.items():
        assert relative_error(weight.dequantize() @ produced["probe"], produced[layer]) < bound


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_the_producers(name, engine_for):
    logits = engine_logits(engine_for(FIXTURES / name, dtype="float32"), ids_of(name))
    bound = 1e-5 if "fp8" in name else INT8_INPUT_BOUND
    assert relative_error(logits, expected(name)["logits"]) < bound


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("gptqmodel_act_order", {"zero_points", "permutation"}),
        ("auto_round_awq", {"zero_points"}),
        ("compressed_w4a16_asymmetric", {"zero_points"}),
        ("modelopt_int4_awq", {"pre_quant_scale"}),
        ("auto_round_gptq", set()),
    ],
)
def test_engines_hold_only_the_extras_that_they_need(name, extras, engine_for):
    weights = read_plan(engine_for(FIXTURES / name, dtype="float32"))["weights"]
    found = {field for weight in weights.values() for field in weight}
    assert found & {"zero_points", "permutation", "pre_quant_scale"} == extras


@pytest.mark.parametrize("name", KV_SCALES)
def test_cache_has_the_checkpoints_type_and_scales(name, engine_for):
    logits = engine_logits(engine_for(FIXTURES / name), ids_of(name))
    wanted, unrounded = (
        rounded_logits(name, FIXTURES / name, activations=False, cache=on) for on in (True, False)
    )
    # A few values may round to the other neighbour. With other scales, nearly all would.
    assert relative_error(logits, wanted) < relative_error(unrounded, wanted) / 4


@pytest.mark.parametrize("divisor", [8, 1e-6], ids=["saturates", "underflows"])
@pytest.mark.parametrize("ending", ["k_scale", "v_scale"])
def test_an_unsound_cache_scale_is_replaced(ending, divisor, copy_of, tmp_path):
    name = "modelopt_fp8"
    folder = shrink_scales(copy_of(FIXTURES / name), ending, divisor)
    built = build_engine(folder, tmp_path / "engine", BuildOptions())
    assert any("KV scales" in notice for notice in built.notices)
    unrounded = rounded_logits(name, folder, activations=False, cache=False)
    sound, unsound = (
        relative_error(rounded_logits(name, each, activations=False, cache=True), unrounded)
        for each in (FIXTURES / name, folder)
    )
    error = relative_error(engine_logits(built.path, ids_of(name)), unrounded)
    assert error < 1.5 * sound < unsound


def test_older_modelopt_exports_have_a_config_of_their_own(copy_of, engine_for):
    folder = copy_of(FIXTURES / "modelopt_fp8")
    edit_json(folder / "config.json", remove=["quantization_config"])
    old, new = (Engine.open(engine_for(f)).config for f in (folder, FIXTURES / "modelopt_fp8"))
    assert old["files"] == new["files"]


def test_autogptqs_biases_of_zeros_are_accepted(copy_of, engine_for):
    def add_bias(tensors):
        tensors["model.layers.0.mlp.up_proj.bias"] = tensors["model.norm.weight"] * 0

    folder = copy_of(FIXTURES / "auto_round_gptq")
    edit_tensors(folder, add_bias)
    with_bias, plain = (Engine.open(engine_for(f)) for f in (folder, FIXTURES / "auto_round_gptq"))
    assert with_bias.config["files"] == plain.config["files"]


def test_the_checkpoints_own_qformat_quantizes_the_rest(engine_for):
    folder, table = FIXTURES / "auto_round_gptq", "model.embed_tokens.weight"
    assert read_plan(engine_for(folder))["weights"][table]["element"] == "float16"
    assert read_plan(engine_for(folder, qformat="int4"))["weights"][table]["element"] == "int8"


@pytest.mark.parametrize("name", ["gptqmodel_act_order", "modelopt_int8_sq", "modelopt_fp8"])
def test_same_bits(name, engine_for):
    workload = Workload(engine_for(FIXTURES / name))
    for check in CHECKS:
        check(workload)
    check_batched(workload, num_threads=2)


def test_commands_need_no_torch_and_state_the_precisions(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; from trtstack.cli import main; sys.exit(main())"
    )

    def run(*arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    run("build", FIXTURES / "modelopt_fp8", "-o", tmp_path / "engine", "--target", "cuda")
    report = json.loads(run("inspect", tmp_path / "engine", "--json"))
    assert report["pretrained_config"]["quantization"] == {
        "quant_algo": "fp8",
        "kv_cache_quant_algo": "fp8",
        "quant_method": "modelopt",
    }
    assert [(f["element"], f["activations"]) for f in report["formats"]] == [
        ("float8_e4m3", "float8_static"),
        ("bfloat16", "unquantized"),
    ]
    assert "sm_89" in report["fp8_tensor_cores"]


def test_fusion_keeps_each_slices_scale(engine_for):
    """The logits above would show a fault; this shows that the fixture can."""
    weights = imported_weights(FIXTURES / "modelopt_fp8")
    scales = [weights[f"model.layers.0.self_attn.{part}_proj"].scales[0, 0] for part in "qkv"]
    assert len(np.unique(scales)) == 3
    plan = read_plan(engine_for(FIXTURES / "modelopt_fp8"))
    assert "model.layers.0.self_attn.qkv_proj.weight" in plan["weights"]
