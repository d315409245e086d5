"""Estimates the sizes of an Attention's Q, K and V from the weights alone.

The norm before it is taken to give independent channels of unit variance. The peaks assume nothing:
no text can exceed them.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.parameter import Floats
from trtstack_builder.quantize.kv_noise import AttentionInputs, Channels, Doubles

_CHUNK_ROWS = 256


def estimate_inputs(attention: ir.Node) -> AttentionInputs:
    attributes = g.attributes_of(attention)
    moments = _projected(_producer(attention, "trtstack.Linear"))
    heads, kv_heads = attributes["num_heads"], attributes["num_kv_heads"]
    parts = np.split(moments.reshape(3, -1, attributes["head_size"]), [heads, heads + kv_heads], 1)
    q, k, v = (Channels(*part) for part in parts)
    if attention.inputs[3] is not None:
        q = _normed(q, _vector(attention.inputs[3]), attributes["qk_epsilon"])
        k = _normed(k, _vector(attention.inputs[4]), attributes["qk_epsilon"])
    if (frequencies := attention.inputs[2]) is not None:
        q, k = (_rotated(x, g.width_of(frequencies), attributes["rope_magnitude"]) for x in (q, k))
    return AttentionInputs(q, k, v)


def output_gains(attention: ir.Node) -> Doubles:
    """[KV heads, head size]: the sum of the squared weights that read each channel of V."""
    [reader] = attention.outputs[0].consumers()
    if g.op_of(reader) == "trtstack.SelectRows":
        [reader] = reader.outputs[0].consumers()
    gains = np.sum([np.square(rows).sum(axis=0) for rows in _rows_of(reader)], 0, np.float64)
    attributes = g.attributes_of(attention)
    return np.asarray(gains.reshape(attributes["num_kv_heads"], -1, attributes["head_size"]).sum(1))


def _projected(linear: ir.Node) -> Doubles:
    """[3, outputs]: the fields of Channels."""
    norm = _producer(linear, "trtstack.Norm")
    scale = _vector(norm.inputs[2])
    shift = np.zeros_like(scale) if norm.inputs[3] is None else _vector(norm.inputs[3])
    sums = [(rows @ shift, np.square(rows * scale).sum(axis=1)) for rows in _rows_of(linear)]
    mean, variance = np.concatenate(sums, axis=1, dtype=np.float64)
    if linear.inputs[2] is not None:
        mean += _vector(linear.inputs[2])
    peak = np.abs(mean) + np.sqrt(variance * len(scale))  # by Cauchy and Schwarz
    return np.stack([np.square(mean) + variance, variance, peak])


def _normed(x: Channels, scale: Floats, epsilon: float) -> Channels:
    gain = np.square(scale) / (x.square.mean(axis=1, keepdims=True) + epsilon)
    peak = np.broadcast_to(np.abs(scale) * np.sqrt(len(scale)), x.peak.shape)
    return Channels(x.square * gain, x.variance * gain, peak)


def _rotated(x: Channels, pairs: int, magnitude: float) -> Channels:
    """Over all positions, the two channels of a pair share its energy."""

    def shared(energy: Doubles, share: float) -> Doubles:
        first, second, rest = np.split(energy, [pairs, 2 * pairs], axis=1)
        each = (first + second) * share * magnitude**2
        return np.concatenate([each, each, rest], axis=1)

    peak = np.sqrt(shared(np.square(x.peak), 1))
    return Channels(shared(x.square, 0.5), shared(x.variance, 0.5), peak)


def _producer(node: ir.Node, op: str) -> ir.Node:
    producer = g.operand(node, 0).producer()
    if producer is None or g.op_of(producer) != op:
        raise NotImplementedError(f"an 8-bit KV cache needs {node.name} to follow a {op}")
    return producer


def _vector(value: ir.Value | None) -> Floats:
    assert value is not None
    return np.asarray(g.parameter_of(value).numpy(), np.float32)


def _rows_of(linear: ir.Node) -> Iterator[Floats]:
    matrix = g.parameter_of(g.operand(linear, 1))
    if matrix.prequantized is None:
        return matrix.chunks(_CHUNK_ROWS)
    weight, starts = matrix.prequantized(), range(0, matrix.rows, _CHUNK_ROWS)
    return (weight.with_rows(slice(row, row + _CHUNK_ROWS)).dequantize() for row in starts)
