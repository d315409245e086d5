"""One quantized model under other labels, true or false, and with parts that do not match."""

import json

import numpy as np
import pytest
import torch

from accuracy.comparison import engine_logits
from importers.reference import (
    FIXTURES,
    edit_tensors,
    expected,
    ids_of,
    imported_weights,
    relative_error,
)
from support.checkpoints import edit_json
from support.plans import read_plan
from trtstack_builder import BuildError, BuildOptions, build_engine

INT8_INPUT_BOUND = 0.03  # as for the producers' own checkpoints
Q, K = "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.k_proj"


def settings_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())["quantization_config"]


@pytest.fixture
def relabelled(copy_of):
    def make(name, **fields):
        folder = copy_of(FIXTURES / name)
        edit_json(folder / "config.json", **{"quantization_config": None} | fields)
        return folder

    return make


@pytest.fixture
def assert_same_engine(engine_for, tmp_path):
    """Returns the notices."""

    def check(folder, name, **options):
        result = build_engine(folder, tmp_path / "engine", BuildOptions(**options))
        original = engine_for(FIXTURES / name, **options) / "rank0.engine"
        assert (result.path / "rank0.engine").read_bytes() == original.read_bytes()
        return " ".join(result.notices)

    return check


@pytest.mark.parametrize("name", ["auto_round_gptq", "gptqmodel_act_order"])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("saved", ["gptq", "gptq_v2"])
def test_zero_points_outrank_the_label(name, label, saved, relabelled, assert_same_engine):
    def to_version_2(tensors):
        tensors |= {key: array + 0x11111111 for key, array in tensors.items() if "qzeros" in key}

    folder = relabelled(name, quantization_config=settings_of(name) | {"checkpoint_format": label})
    if saved == "gptq_v2":
        edit_tensors(folder, to_version_2)
    assert (f"those of {saved}:" in assert_same_engine(folder, name)) == (label != saved)


def test_asymmetric_8_bit_zero_points_outrank_the_label(copy_of, tmp_path):
    def near_their_zero_points(tensors):
        """So that these small matrices' means are as exact as those of real ones."""
        for key, array in tensors.items():
            if key.endswith(("qweight", "qzeros")):
                codes, middle = (
                    array.numpy().view(np.uint8),
                    127 if key.endswith("qweight") else 126,
                )
                codes[:] = middle + np.random.default_rng(0).integers(-1, 2, codes.shape)

    def to_version_2(tensors):
        tensors |= {key: array + 0x01010101 for key, array in tensors.items() if "qzeros" in key}

    folder, engines = copy_of(FIXTURES / "auto_round_gptq_8bit"), []
    for change in (near_their_zero_points, to_version_2):
        edit_tensors(folder, change)
        result = build_engine(folder, tmp_path / "engine", BuildOptions())
        assert ("those of gptq_v2" in " ".join(result.notices)) == (change is to_version_2)
        engines.append((result.path / "rank0.engine").read_bytes())
    assert engines[0] == engines[1]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gptqmodel_act_order", {"sym": True, "desc_act": False}),
        ("auto_round_gptq", {"sym": False, "desc_act": True, "quant_method": "GPTQ"}),
        ("auto_round_gptq", {"quant_method": "auto-round"}),
        ("auto_round_awq", {"zero_point": False, "version": "GEMM"}),
        ("auto_round_awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ("compressed_w4a16", {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}),
    ],
    ids=str,
)
def test_other_settings(name, fields, relabelled, assert_same_engine):
    assert_same_engine(relabelled(name, quantization_config=settings_of(name) | fields), name)


@pytest.mark.parametrize("fields", [{"bits": 8}, {"group_size": 64}, {"quant_method": "awq"}])
def test_settings_that_shapes_contradict(fields, relabelled, tmp_path):
    settings = settings_of("auto_round_gptq") | fields
    folder = relabelled("auto_round_gptq", quantization_config=settings)
    with pytest.raises(BuildError, match=r"config\.json"):
        build_engine(folder, tmp_path / "engine", BuildOptions())


def test_compression_config(relabelled, assert_same_engine):
    name = "compressed_w8a8"
    assert_same_engine(relabelled(name, compression_config=settings_of(name)), name)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("auto_round_gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("auto_round_awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, relabelled, assert_same_engine):
    (folder := relabelled(name)).joinpath(file).write_text(json.dumps(settings))
    assert_same_engine(folder, name)


STATIC = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}


@pytest.mark.parametrize(
    ("name", "settings", "names"),
    [
        ("compressed_fp8_static", STATIC, {}),
        (
            "compressed_fp8_static",
            STATIC | {"weight_block_size": None},
            {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"},
        ),
        ("compressed_fp8_dynamic", {"quant_method": "fp8", "ignored_layers": ["lm_head"]}, {}),
        ("compressed_fp8_dynamic", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200}, {}),
    ],
)
def test_fp8(name, settings, names, relabelled, assert_same_engine):
    def rename(tensors):
        for key in list(tensors):
            layer, _, last = key.rpartition(".")
            tensors[f"{layer}.{names.get(last, last)}"] = tensors.pop(key)

    edit_tensors(folder := relabelled(name, quantization_config=settings), rename)
    assert_same_engine(folder, name, target="cuda")  # which keeps the inputs' scales


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("name", ["auto_round_gptq_8bit", "auto_round_mixed"])
def test_8_bits_and_mixed_layers(name, tp_size, engine_for):
    produced = expected(name)
    for layer, weight in imported_weights(FIXTURES / name).items():
        assert relative_error(weight.dequantize() @ produced["probe"], produced[layer]) < 1e-3
    engine = engine_for(FIXTURES / name, dtype="float32", tp_size=tp_size)
    assert (
        relative_error(engine_logits(engine, ids_of(name)), produced["logits"]) < INT8_INPUT_BOUND
    )


def test_a_gpu_holds_grouped_int8_decoded(relabelled, tmp_path):
    name = "auto_round_gptq_8bit"
    weights = imported_weights(FIXTURES / name)

    def decode(tensors):
        for key in [key for key in tensors if key.rpartition(".")[0] in weights]:
            del tensors[key]
        tensors |= {f"{k}.weight": torch.tensor(w.dequantize()).half() for k, w in weights.items()}

    edit_tensors(plain := relabelled(name), decode)
    ours, wanted = (
        build_engine(folder, tmp_path / folder.name / "engine", BuildOptions(target="cuda"))
        for folder in (FIXTURES / name, plain)
    )
    assert (ours.path / "rank0.engine").read_bytes() == (wanted.path / "rank0.engine").read_bytes()
    assert any("no kernel for int8 with groups" in notice for notice in ours.notices)


@pytest.mark.parametrize("name", ["compressed_w8a8", "gptqmodel_act_order", "modelopt_int4_awq"])
def test_a_fused_matrix_that_is_partly_quantized(name, copy_of, tmp_path):
    plain = torch.tensor(imported_weights(FIXTURES / name)[K].dequantize()).contiguous()

    def leave_k_alone(tensors):
        for key in [key for key in tensors if key.startswith(K)]:
            del tensors[key]
        tensors[f"{K}.weight"] = plain

    edit_tensors(folder := copy_of(FIXTURES / name), leave_k_alone)
    result = build_engine(folder, tmp_path / "engine", BuildOptions(dtype="float32"))
    logits = engine_logits(result.path, ids_of(name))
    assert relative_error(logits, expected(name)["logits"]) < INT8_INPUT_BOUND
    elements = [weight["element"] for weight in read_plan(result.path)["weights"].values()]
    assert elements.count("float32") == 2  # that matrix, and the embedding
    assert any(Q in notice for notice in result.notices)


def test_a_quantized_head(copy_of, tmp_path):
    """K has the head's shape, so its codes can stand for one."""
    folder = copy_of(FIXTURES / "compressed_w8a8")
    edit_json(folder / "config.json", tie_word_embeddings=False)
    decoded = torch.tensor(imported_weights(FIXTURES / "compressed_w8a8")[K].dequantize())

    def copy_k(tensors):
        for part in ("weight", "weight_scale"):
            tensors[f"lm_head.{part}"] = tensors[f"{K}.{part}"].clone()

    def decode(tensors):
        del tensors["lm_head.weight_scale"]
        tensors["lm_head.weight"] = decoded

    engines = []
    for change in (copy_k, decode):
        edit_tensors(folder, change)
        engine = build_engine(folder, tmp_path / change.__name__, BuildOptions(dtype="float32"))
        engines.append((engine.path / "rank0.engine").read_bytes())
    assert engines[0] == engines[1]
