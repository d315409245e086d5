"""Guesses from the weights alone which inputs of a matrix are loud, where nothing measured them."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.parameter import Floats

_CHUNK_ROWS = 256
_FLOOR = 1e-3  # of the mean: a guess should not let any column go unheeded


def estimate_column_costs(weight: ir.Value) -> Floats | None:
    """The mean square of each of a matrix's inputs, relative to their mean."""
    node, index = next(iter(weight.uses()))
    energy = _energy_of(g.operand(node, 0))
    if energy is not None and g.op_of(node) == "trtstack.Experts" and index % 2:  # a down
        energy = _through(g.operand(node, index - 1), energy, gated=True)
    if energy is None or not energy.any():
        return None
    return np.asarray(energy / energy.mean() + _FLOOR, np.float32)


def _energy_of(x: ir.Value) -> NDArray[np.float64] | None:
    if (node := x.producer()) is None:
        return None
    if g.op_of(node) == "trtstack.Norm":  # its scale and bias
        vectors = [g.parameter_of(value).numpy() for value in node.inputs[2:] if value is not None]
        return np.asarray(np.square(vectors, dtype=np.float64).sum(axis=0))
    if (inputs := _energy_of(g.operand(node, 0))) is None:
        return None
    attributes = g.attributes_of(node)
    match g.op_of(node):
        case "trtstack.SelectRows":
            return inputs
        case "trtstack.Attention":  # each head's output is a mean of its values
            kv_heads = attributes["num_kv_heads"]
            values = inputs.reshape(-1, attributes["head_size"])[-kv_heads:]
            return values.repeat(attributes["num_heads"] // kv_heads, axis=0).ravel()
        case "trtstack.Linear":
            return _through(g.operand(node, 1), inputs, gated=attributes["gated"])
    return None


def _through(
    weight: ir.Value, inputs: NDArray[np.float64], *, gated: bool
) -> NDArray[np.float64] | None:
    if (matrix := g.parameter_of(weight)).prequantized is not None:
        return None
    chunks = matrix.chunks(_CHUNK_ROWS)
    outputs = np.concatenate([np.square(chunk, dtype=np.float64) @ inputs for chunk in chunks])
    return outputs[0::2] * outputs[1::2] if gated else outputs
