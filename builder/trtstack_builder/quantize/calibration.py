"""What calibration learns about a model, and how that changes its fused graph."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.parameter import Floats, Parameter

# E4M3 ends at 448. Being a floating type, it loses nothing by leaving room for larger values than
# calibration saw.
_FP8_PEAK = 448 / 2
_KEY = "inputs"


@dataclass(frozen=True)
class Inputs:
    """What one matrix was given during calibration."""

    moments_file: Path  # the sum of x x^T, as a .npy file: too large to keep for every matrix
    fp8_scale: float | None = None
    channel_scales: Floats | None = None  # [columns]: x is better multiplied by these

    def read_moments(self) -> Floats:
        moments: Floats = np.load(self.moments_file)
        if self.channel_scales is not None:
            moments *= self.channel_scales
            moments *= self.channel_scales[:, None]
        return moments


@dataclass(frozen=True)
class Calibration:
    inputs: dict[str, Inputs]  # by the fused matrix's name
    kv_scales: dict[str, tuple[float, float]]  # by the attention's name


def fp8_scale(peak: float) -> float:
    return peak / _FP8_PEAK or 1.0


def apply_inputs(graph: ir.Graph, by_matrix: dict[str, Inputs]) -> None:
    """Marks each matrix with its inputs, and moves their channel scales into the weights."""
    for node in g.nodes_of(graph, "trtstack.Linear"):
        weight = g.operand(node, 1)
        if (inputs := by_matrix.get(str(weight.name))) is None:
            continue
        scales = inputs.channel_scales
        if scales is not None and _scale_at_source(g.operand(node, 0), scales):
            _multiply(weight, columns=np.reciprocal(scales))
        else:
            inputs = Inputs(inputs.moments_file, inputs.fp8_scale)
        weight.meta[_KEY] = inputs
    for node in g.nodes_of(graph, "trtstack.Experts"):
        for matrix in filter(g.is_parameter, node.inputs):
            matrix.meta[_KEY] = by_matrix.get(str(matrix.name))


def inputs_of(weight: ir.Value) -> Inputs | None:
    inputs: Inputs | None = weight.meta.get(_KEY)
    return inputs


def _scale_at_source(x: ir.Value, scales: Floats) -> bool:
    """Has the operation that makes `x` scale it, where that costs nothing at run time."""
    if (norm := g.private_producer(x, "trtstack.Norm")) is not None and x is norm.outputs[0]:
        parameters, factors = norm.inputs[2:], scales
    elif (mlp := g.private_producer(x, "trtstack.Linear")) and g.attributes_of(mlp)["gated"]:
        parameters = mlp.inputs[1:]  # whose rows alternate gate and up
        factors = np.stack([np.ones_like(scales), scales], axis=1).ravel()
    else:
        return False
    for value in parameters:
        if value is not None:
            _multiply(value, rows=factors)
    return True


def _multiply(value: ir.Value, rows: Floats | None = None, columns: Floats | None = None) -> None:
    old = g.parameter_of(value)

    def read_rows(start: int, stop: int) -> Floats:
        chunk = old.read_rows(start, stop)
        if rows is not None:
            chunk = (chunk.T * rows[start:stop]).T
        return chunk if columns is None else chunk * columns

    value.const_value = Parameter(str(old.name), old.dims, read_rows)
