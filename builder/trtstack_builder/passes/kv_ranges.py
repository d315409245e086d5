"""Estimates the sizes of an Attention's Q, K and V from the weights alone.

The norm before it is taken to give independent channels of unit variance. The peaks assume nothing:
no text can exceed them.
"""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Floats
from trtstack_builder.operations import Attention, Linear, Norm, Operation, SelectRows
from trtstack_builder.quantize.kv_noise import AttentionInputs, Channels, Doubles

_CHUNK_ROWS = 256
_Kind = TypeVar("_Kind", bound=Operation)


def estimate_inputs(node: Attention) -> AttentionInputs:
    moments = _projected(_producer(node.qkv, Linear)).reshape(3, -1, node.head_size)
    parts = np.split(moments, [node.num_heads, node.num_heads + node.num_kv_heads], 1)
    q, k, v = (Channels(*part) for part in parts)
    if node.q_norm is not None:
        q = _normed(q, _vector(node.q_norm), node.qk_epsilon)
        k = _normed(k, _vector(node.k_norm), node.qk_epsilon)
    if node.frequencies is not None:
        q, k = (_rotated(x, g.width_of(node.frequencies), node.rope_magnitude) for x in (q, k))
    return AttentionInputs(q, k, v)


def output_gains(node: Attention) -> Doubles:
    """[KV heads, head size]: the sum of the squared weights that read each channel of V."""
    [reader] = node.output.consumers()
    if isinstance(reader, SelectRows):
        [reader] = reader.output.consumers()
    assert isinstance(reader, Linear)
    gains = np.sum([np.square(rows).sum(axis=0) for rows in _rows_of(reader)], 0, np.float64)
    return np.asarray(gains.reshape(node.num_kv_heads, -1, node.head_size).sum(1))


def _projected(linear: Linear) -> Doubles:
    """[3, outputs]: the fields of Channels."""
    norm = _producer(linear.x, Norm)
    scale = _vector(norm.scale)
    shift = np.zeros_like(scale) if norm.bias is None else _vector(norm.bias)
    sums = [(rows @ shift, np.square(rows * scale).sum(axis=1)) for rows in _rows_of(linear)]
    mean, variance = np.concatenate(sums, axis=1, dtype=np.float64)
    if linear.bias is not None:
        mean += _vector(linear.bias)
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


def _producer(x: ir.Value, kind: type[_Kind]) -> _Kind:
    if not isinstance(producer := x.producer(), kind):
        raise NotImplementedError(
            f"an 8-bit KV cache needs {x.name} to come from a {kind.__name__}"
        )
    return producer


def _vector(value: ir.Value | None) -> Floats:
    assert value is not None
    return np.asarray(g.parameter_of(value).numpy(), np.float32)


def _rows_of(linear: Linear) -> Iterator[Floats]:
    matrix = g.parameter_of(linear.weight)
    if matrix.prequantized is None:
        return matrix.chunks(_CHUNK_ROWS)
    weight, starts = matrix.prequantized(), range(0, matrix.rows, _CHUNK_ROWS)
    return (weight.with_rows(slice(row, row + _CHUNK_ROWS)).dequantize() for row in starts)
