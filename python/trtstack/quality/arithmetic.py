"""The fused operations in float32, as cpp/runtime/engine/plan.h defines them, with nothing rounded.

An activation is [windows, length, width], and each window starts at position 0.
"""

import math
from collections.abc import Callable
from operator import add, mul

import numpy as np
import onnx_ir as ir

from trtstack.quality.processor import Array, Processor
from trtstack_builder import graph as g
from trtstack_builder import operations as ops

# Sees a Linear's or the Experts' "input", or an Attention's "queries", "keys" and "values".
Observer = Callable[[ops.Operation, str, Array], None]

_CHUNK_ELEMENTS = 1 << 22  # of a matrix, read at once
_QUERIES_AT_ONCE = 256
# Abramowitz and Stegun's 7.1.26, good to 1.5e-7: NumPy has no erf.
_ERF_STEP, _ERF_TERMS = (
    0.3275911,
    (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592),
)


class Arithmetic:
    """Holds the weights of the nodes that it has run, so it should last for only a few."""

    def __init__(self, processor: Processor, observe: Observer = lambda *_: None) -> None:
        self._processor, self._xp, self._observe = processor, processor.xp, observe
        self._weights: dict[ir.Value, Array] = {}

    def run(self, node: ops.Operation, values: dict[ir.Value, Array]) -> list[Array]:
        """The node's outputs. The token ids among `values` are a NumPy array."""
        match node:
            case ops.Embedding():
                return [self._embedding(node, values[node.input_ids])]
            case ops.Norm():
                x = values[node.x]
                x = x if node.residual is None else x + values[node.residual]
                return [self._norm(node, x), x][: len(node.outputs)]
            case ops.Linear():
                return [self._linear(node, values[node.x])]
            case ops.Attention():
                return [self._attention(node, values[node.qkv])]
            case ops.Experts():
                y = self._experts(node, values[node.x], values[node.router_logits])
                return [y if node.addend is None else y + values[node.addend]]
            case ops.Elementwise():
                return [self._elementwise(node, values)]
            case ops.Columns():  # only a rank's has gaps
                parts = [values[x][..., at : at + width] for x, at, width, _ in node.pieces]
                return [self._xp.concatenate(parts, axis=-1)]
            case ops.SelectRows():  # every token is wanted
                return [values[node.x]]
        raise NotImplementedError(f"{node.op_type} ({node.name}) has no reference arithmetic")

    def _weight(self, value: ir.Value) -> Array:
        if value not in self._weights:
            parameter, start = g.parameter_of(value), 0
            self._weights[value] = whole = self._processor.zeros(*parameter.dims)
            for chunk in parameter.chunks(max(1, _CHUNK_ELEMENTS // parameter.columns)):
                whole[start : start + len(chunk)] = self._processor.put(chunk)
                start += len(chunk)
        return self._weights[value]

    def _embedding(self, node: ops.Embedding, ids: Array) -> Array:
        table = g.parameter_of(node.table)
        tokens, places = np.unique(ids.ravel(), return_inverse=True)
        rows = np.concatenate([table.read_rows(token, token + 1) for token in tokens.tolist()])
        x = rows[places].reshape(*ids.shape, -1) * np.float32(
            1 if node.scale is None else node.scale
        )
        if node.position_table is not None:
            x += g.parameter_of(node.position_table).read_rows(0, ids.shape[1])
        return self._processor.put(x)

    def _norm(self, node: ops.Norm, x: Array) -> Array:
        if node.kind == "layer":
            x = x - x.mean(axis=-1, keepdims=True)
        heads = x.reshape(-1, node.head_size or x.shape[-1])
        y = self._rms_norm(heads, node.scale, node.epsilon).reshape(x.shape)
        return y if node.bias is None else y + self._weight(node.bias)

    def _rms_norm(self, x: Array, scale: ir.Value, epsilon: float) -> Array:
        rms = self._xp.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
        return x / rms * self._weight(scale)

    def _linear(self, node: ops.Linear, x: Array) -> Array:
        self._observe(node, "input", x)
        y = x.reshape(-1, x.shape[-1]) @ self._weight(node.weight).T
        if node.bias is not None:
            y += self._weight(node.bias)
        y = self._activated(y, node.activation, gated=bool(node.gated))
        return self._capped(y, node.soft_cap).reshape(*x.shape[:-1], -1)

    def _elementwise(self, node: ops.Elementwise, values: dict[ir.Value, Array]) -> Array:
        put, y = self._processor.put, values[node.x]
        if node.frequencies is not None:
            (pairs, partners, signs), (cos, sin) = node.rotation(), self._turns(node, y.shape[1])
            own, others = np.where(signs, cos[:, pairs], np.float32(1)), sin[:, pairs] * signs
            y = y * put(own) + y[..., put(partners)] * put(others)
        y = self._scaled_by_position(node, y) * (1 if node.scale is None else node.scale)
        operands = node.gains, node.factor, node.addend, node.bias
        for combine, other in zip((mul, mul, add, add), operands, strict=True):
            if other is not None:
                y = combine(y, values[other] if other in values else self._weight(other))
        y = self._activated(y, node.activation or "identity", gated=False)
        return self._capped(y, node.soft_cap)

    def _scaled_by_position(self, node: ops.Attention | ops.Elementwise, x: Array) -> Array:
        if node.position_beta is None:
            return x
        steps = np.arange(x.shape[-2], dtype=np.float32)[:, None] // node.position_period
        return x * self._processor.put(1 + node.position_beta * np.log1p(steps))

    def _activated(self, y: Array, activation: str, *, gated: bool) -> Array:
        xp, x = self._xp, y[:, 0::2] if gated else y
        match activation:
            case "identity":
                pass
            case "silu":
                x = x / (1 + xp.exp(-x))
            case "relu":
                x = x * (x > 0)
            case "gelu_tanh":
                x = 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
            case "gelu":
                t, tail = 1 / (1 + _ERF_STEP * math.sqrt(0.5) * xp.abs(x)), 0.0
                for term in _ERF_TERMS:
                    tail = (tail + term) * t
                x = x * (x > 0) - 0.5 * xp.abs(x) * tail * xp.exp(-0.5 * x * x)
            case other:
                raise NotImplementedError(f"{other} has no reference arithmetic")
        return x * y[:, 1::2] if gated else x

    def _capped(self, x: Array, cap: float | None) -> Array:
        return x if cap is None else cap * self._xp.tanh(x / cap)

    def _attention(self, node: ops.Attention, qkv: Array) -> Array:
        heads, kv_heads = node.num_heads, node.num_kv_heads
        count, length, _ = qkv.shape
        split = qkv.reshape(count, length, -1, node.head_size).swapaxes(1, 2)
        q, k, v = split[:, :heads], split[:, heads:-kv_heads], split[:, -kv_heads:]
        if node.q_norm is not None and node.k_norm is not None:
            q = self._rms_norm(q, node.q_norm, node.qk_epsilon)
            k = self._rms_norm(k, node.k_norm, node.qk_epsilon)
        if node.frequencies is not None:
            cos, sin = map(self._processor.put, self._turns(node, length))
            q, k = (self._rotated(x, cos, sin) for x in (q, k))
        q = self._scaled_by_position(node, q)
        self._observe(node, "queries", q)
        self._observe(node, "keys", k)
        self._observe(node, "values", v)
        output = self._processor.zeros(count, length, heads, node.head_size)
        for start in range(0, length, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, length)
            behind = np.arange(start, stop)[:, None] - np.arange(stop)
            is_seen = (behind >= 0) & (behind < (node.window or length))
            mask = self._processor.put(np.where(is_seen, 0, -np.inf).astype(np.float32))
            for i in range(count):
                seen = k[i, :, :stop], v[i, :, :stop]
                attended = self._attend(node, q[i, :, start:stop], *seen, mask)
                output[i, start:stop] = attended.swapaxes(0, 1)
        return output.reshape(count, length, -1)

    def _attend(self, node: ops.Attention, q: Array, k: Array, v: Array, mask: Array) -> Array:
        """[heads, queries, head size]. Heads that share a KV head go through one product."""
        scores = (q * node.scale).reshape(len(k), -1, q.shape[2]) @ k.swapaxes(1, 2)
        scores = self._capped(scores, node.soft_cap).reshape(len(q), *mask.shape)
        shares = self._softmax(scores + mask)
        return (shares.reshape(len(v), -1, v.shape[1]) @ v).reshape(q.shape)

    def _softmax(self, scores: Array) -> Array:
        shares = self._xp.exp(scores - self._xp.amax(scores, axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        return shares

    def _turns(self, node: ops.Attention | ops.Elementwise, length: int) -> tuple[Array, Array]:
        """The cosines and sines, as NumPy arrays [length, frequencies]."""
        is_long = node.long_frequencies is not None and length > node.max_short_length
        frequencies = node.long_frequencies if is_long else node.frequencies
        assert frequencies is not None
        angles = np.outer(np.arange(length, dtype=np.float32), g.parameter_of(frequencies).numpy())
        magnitude = np.float32(node.rope_magnitude)
        return np.cos(angles) * magnitude, np.sin(angles) * magnitude

    def _rotated(self, x: Array, cos: Array, sin: Array) -> Array:
        """`x` is [windows, heads, length, head size]."""
        pairs = cos.shape[1]
        a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        return self._xp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    def _experts(self, node: ops.Experts, x: Array, logits: Array) -> Array:
        self._observe(node, "input", x)
        put, rows = self._processor.put, x.reshape(-1, x.shape[-1])
        chosen, shares = self._route(node, logits.reshape(len(rows), -1))
        output = self._processor.zeros(*rows.shape)
        for expert, (gate_up, down) in enumerate(node.held):
            if (is_chosen := chosen == expert).any():
                tokens = put(np.flatnonzero(is_chosen.any(axis=1)))
                y = rows[tokens] @ self._weight(gate_up).T
                y = self._activated(y, node.activation, gated=True) @ self._weight(down).T
                output[tokens] += y * put(shares[is_chosen][:, None])
        return output.reshape(x.shape) * (node.scale or 1)

    def _route(self, node: ops.Experts, logits: Array) -> tuple[Array, Array]:
        """Each row's experts and their weights, as NumPy arrays."""
        if node.selection_bias is None:
            keys = shares = self._processor.get(self._softmax(logits))
        else:
            shares = self._processor.get(1 / (1 + self._xp.exp(-logits)))
            keys = shares + g.parameter_of(node.selection_bias).numpy()
            groups = keys.reshape(len(keys), node.num_groups, -1)  # a view
            order = np.argsort(-np.sort(groups)[..., -2:].sum(axis=2), kind="stable")
            np.put_along_axis(groups, order[:, node.top_groups :, None], -np.inf, axis=1)
        chosen = np.argsort(-keys, kind="stable")[:, : node.top_k]
        shares = np.take_along_axis(shares, chosen, axis=1)
        if node.normalize:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return chosen, shares
