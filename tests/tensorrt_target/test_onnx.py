"""The graph that TensorRT receives, evaluated on the CPU. TensorRT-RTX has compiled each one."""

import dataclasses
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest

from accuracy.comparison import random_ids
from support import unfused
from tensorrt_target.evaluator import Session
from tensorrt_target.reference import (
    CASES,
    FLOAT16_BOUND,
    bound_for,
    check_scales,
    error_of_logits,
    expected_logits,
    relative_error,
    sm_of,
)
from trtstack_builder.quantize.weight import QuantizedWeight
from trtstack_builder.targets import weights

VOCABULARY = ("model.embed_tokens", "lm_head")
FIRST, SECOND = random_ids(44), random_ids(19)


def evaluate(engine):
    """The logits of FIRST, and of the end of SECOND, from a packed prefill and four decodes."""
    session = Session(engine)
    prefill = session.logits([FIRST[:40], SECOND[:15]], [*range(40), 54])
    decodes = np.stack(
        [session.logits([[a], [b]], [0, 1]) for a, b in zip(FIRST[40:], SECOND[15:], strict=True)]
    )
    return np.concatenate([prefill[:40], decodes[:, 0], prefill[40:], decodes[:, 1]])


def operations(engine):
    model = onnx.load(engine / "rank0.onnx", load_external_data=False)
    return Counter(node.op_type for node in model.graph.node)


@pytest.mark.parametrize(("family", "options"), CASES)
def test_logits_match_transformers(family, options, tiny_engine, tiny_checkpoint):
    engine, sm = tiny_engine(family, **options), sm_of(options)
    onnx.checker.check_model(engine / "rank0.onnx")
    checkpoint, actual = tiny_checkpoint(family), evaluate(engine)
    first, second = expected_logits(checkpoint, options, sm, [FIRST, SECOND])
    error = error_of_logits(checkpoint, actual, np.concatenate([first, second[14:]]))
    assert error < bound_for(options, sm)
    check_scales(checkpoint, options, sm, FIRST, actual[: len(FIRST)], first)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        *((each, 1) for each in ("cohere2", "gemma2", "gpt2", "ministral3", "qwen3")),
        ("phi", 2),
        ("olmo3", 3),
    ],
)
def test_a_graph_that_no_pass_fused(family, ranks, tiny_checkpoint, build_tiny, monkeypatch):
    unfused.turn_off(monkeypatch)
    actual = evaluate(
        build_tiny(checkpoint := tiny_checkpoint(family), dtype="float16", tp_size=ranks)
    )
    first, second = expected_logits(checkpoint, {}, 89, [FIRST, SECOND])
    assert error_of_logits(checkpoint, actual, np.concatenate([first, second[14:]])) < FLOAT16_BOUND


@pytest.mark.slow
def test_each_sequence_has_its_own_longrope_factors(tiny_engine, tiny_checkpoint):
    long, rows = random_ids(70), range(70 + len(SECOND))
    actual = Session(tiny_engine("phi3"), long=[1]).logits([SECOND, long], rows)
    expected = expected_logits(tiny_checkpoint("phi3"), {}, 89, [SECOND, long])
    assert relative_error(actual, np.concatenate(expected)) < FLOAT16_BOUND


@pytest.mark.parametrize(
    ("options", "native", "rounded", "plugin"),
    [
        ({}, 9, 0, 0),
        ({"qformat": "fp8"}, 9, 8, 0),
        ({"qformat": "fp8", "gpu_arch": "sm_80"}, 1, 0, 8),
        ({"qformat": "int8"}, 0, 0, 9),
        ({"qformat": "int4"}, 6, 0, 3),
    ],
)
def test_tensorrt_has_the_products_that_it_can_express(
    options, native, rounded, plugin, tiny_engine
):
    counts = operations(tiny_engine("llama", **options))
    products = counts["Gemm"], counts["QuantizeLinear"], counts["WeightOnlyGemm"]
    assert products == (native, rounded, plugin)
    assert (counts["PagedAttention"], counts["RopeTable"]) == (2, 1)


def test_matrices_are_external_data(tiny_engine):
    model = onnx.load(tiny_engine("llama") / "rank0.onnx", load_external_data=False)
    inline = [tensor for tensor in model.graph.initializer if not tensor.external_data]
    assert max(np.prod(tensor.dims) for tensor in inline) == 256  # a norm's scale


def reordered(weight, rng):
    permutation = rng.permutation(weight.columns).astype(np.int32)
    scale = rng.uniform(0.5, 1.5, weight.columns).astype(np.float32)
    return dataclasses.replace(weight, permutation=permutation, pre_quant_scale=scale)


def with_zero_points(weight, rng):
    zero_points = rng.integers(-1, 2, weight.scales.shape, np.int8)
    return dataclasses.replace(weight, zero_points=zero_points)


def asymmetric(weight, rng):
    return reordered(with_zero_points(weight, rng), rng)


def with_vanished_rows(weight, rng):
    return dataclasses.replace(weight, scales=weight.scales * (rng.random((weight.rows, 1)) < 0.9))


@pytest.fixture
def calibrate(monkeypatch):
    """calibrate(change) alters each linear weight of later builds, and gives them all by name."""
    quantize, changed = weights.quantize, {}

    def install(change):
        def quantize_and_change(parameter, *arguments):
            weight = quantize(parameter, *arguments)
            if weight.scales is not None and not parameter.name.startswith(VOCABULARY):
                weight = change(weight, np.random.default_rng(0))
            changed[parameter.name] = weight
            return weight

        monkeypatch.setattr(weights, "quantize", quantize_and_change)
        return changed

    return install


def unchanged(weight, rng):
    return weight


@pytest.mark.parametrize(
    ("family", "qformat", "change"),
    [
        ("llama", "int4", asymmetric),
        ("llama", "int4", with_vanished_rows),
        pytest.param("llama", "int4", reordered, marks=pytest.mark.slow),
        pytest.param("mixtral", "int4", with_zero_points, marks=pytest.mark.slow),
        pytest.param("mixtral", "int8", unchanged, marks=pytest.mark.slow),
    ],
)
def test_quantized_weights(
    family, qformat, change, calibrate, tiny_checkpoint, build_tiny, monkeypatch
):
    """Against an engine of the plain matrices that these weights stand for."""
    changed, checkpoint = calibrate(change), tiny_checkpoint(family)
    engine = build_tiny(checkpoint, qformat=qformat)

    def plain(parameter, *arguments):
        return QuantizedWeight("float16", changed[parameter.name].dequantize().astype(np.float16))

    monkeypatch.setattr(weights, "quantize", plain)
    expected = evaluate(build_tiny(checkpoint))
    assert error_of_logits(checkpoint, evaluate(engine), expected) < FLOAT16_BOUND


@pytest.mark.parametrize(
    ("qformat", "activations", "rounded"),
    [
        ("int8", "int8_static", lambda x: np.rint(x).clip(-128, 127)),
        ("fp8", "float8_static", lambda x: x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)),
    ],
)
def test_static_activation_scales(qformat, activations, rounded, calibrate, tiny_llama, build_tiny):
    """Each product, on the input that it was given."""
    scale = 2**-4
    fields = {"activations": activations, "activation_scale": scale}
    changed = calibrate(lambda weight, rng: dataclasses.replace(weight, **fields))
    session = Session(build_tiny(tiny_llama, qformat=qformat))
    (values,), graph = session.step([FIRST], [43]), session.ranks[0].model.graph
    nodes = {(node.name.partition("/")[0], node.op_type): node for node in graph.node}
    layers = [layer for layer, op in nodes if op == "QuantizeLinear"]
    assert len(layers) == 8
    for layer in layers:
        x = values[nodes[layer, "QuantizeLinear"].input[0]].astype(np.float32)
        y = values[nodes[layer, "Gemm"].output[0]]
        expected = rounded(x / scale).astype(np.float32) @ changed[f"{layer}.weight"].dequantize().T
        assert relative_error(y.astype(np.float32), expected * scale) < 2e-3
