"""Guesses from the weights alone which inputs of a matrix are loud, where nothing measured them."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Floats
from trtstack_builder.operations import Attention, Experts, Linear, Norm, SelectRows

_CHUNK_ROWS = 256
_FLOOR = 1e-3  # of the mean: a guess should not let any column go unheeded


def estimate_column_costs(weight: ir.Value) -> Floats | None:
    """The mean square of each of a matrix's inputs, relative to their mean."""
    node = weight.consumers()[0]
    energy = _energy_of(g.operand(node, 0))
    if energy is not None and isinstance(node, Experts):
        gate_ups = {down: gate_up for gate_up, down in node.held}
        if weight in gate_ups:
            energy = _through(gate_ups[weight], energy, gated=not node.is_ungated)
    if energy is None or not energy.any():
        return None
    return np.asarray(energy / energy.mean() + _FLOOR, np.float32)


def _energy_of(x: ir.Value) -> NDArray[np.float64] | None:
    """None where there is no guess, and all columns count alike."""
    match node := x.producer():
        case Norm() if x is node.output and not node.head_size:
            vectors = [g.parameter_of(v).numpy() for v in (node.scale, node.bias) if v is not None]
            return np.asarray(np.square(vectors, dtype=np.float64).sum(axis=0))
        case SelectRows():
            return _energy_of(node.x)
        case Attention() if not node.shares_kv and (qkv := _energy_of(node.qkv)) is not None:
            values = qkv.reshape(-1, node.head_size)[-node.num_kv_heads :]  # a head averages these
            return values.repeat(node.num_heads // node.num_kv_heads, axis=0).ravel()
        case Linear() if (inputs := _energy_of(node.x)) is not None:
            return _through(node.weight, inputs, gated=bool(node.gated))
    return None


def _through(
    weight: ir.Value, inputs: NDArray[np.float64], *, gated: bool
) -> NDArray[np.float64] | None:
    if (matrix := g.parameter_of(weight)).prequantized is not None:
        return None
    chunks = matrix.chunks(_CHUNK_ROWS)
    outputs = np.concatenate([np.square(chunk, dtype=np.float64) @ inputs for chunk in chunks])
    return outputs[0::2] * outputs[1::2] if gated else outputs
