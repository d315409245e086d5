"""QK norm, RoPE, the write to the KV cache, and causal attention over that cache."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.splits import Share, qkv_layout
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting

if TYPE_CHECKING:
    from trtstack_builder.operations.elementwise import Elementwise

_QUERIES_AT_ONCE = 256


class Attention(Operation):
    qkv = Input[ir.Value]()
    positions = Input[ir.Value]()
    frequencies = Input[ir.Value | None]()
    q_norm = Input[ir.Value | None]()  # the scales of the norms: both or neither
    k_norm = Input[ir.Value | None]()
    long_frequencies = Input[ir.Value | None]()  # for a sequence past max_short_length
    sinks = Input[ir.Value | None]()  # a score for each head, which joins the softmax
    shared_qkv = Input[ir.Value | None]()  # with shares_kv, the writer's: for `compute` alone
    layer = Setting[int]()
    shares_kv = Setting[int | None]()  # `qkv` is then Q alone, and `layer` an earlier one's
    num_heads = Setting[int]()
    num_kv_heads = Setting[int]()
    head_size = Setting[int]()
    is_global = Setting[int | None]()  # whether its heads are of the model's second shape
    is_whole = Setting[int | None]()  # whether every rank has all of them
    scale = Setting[float]()
    soft_cap = Setting[float | None]()
    window = Setting[int | None]()
    chunked = Setting[int | None]()  # whether the window starts at a multiple of its size
    lookahead = Setting[int | None]()  # if an image's tokens see each other: the most that it has
    rope_magnitude = Setting[float]()  # with frequencies
    rope_axes = Setting[Sequence[int] | None]()  # for each frequency: time, row or column
    max_short_length = Setting[int]()  # with long_frequencies
    position_beta = Setting[float | None]()  # Q times 1 + beta * ln(1 + position // period)
    position_period = Setting[int]()
    position_offset = Setting[int | None]()  # added to the position there
    qk_epsilon = Setting[float]()  # with the norms
    normalizes_v = Setting[int | None]()  # with the norms, but with no scale
    kv_dtype = Setting[str | None]()  # in place of the engine's
    k_scale = Setting[float | None]()  # of an FP8 cache
    v_scale = Setting[float | None]()

    def plan_fields(self, plan: Plan) -> Fields:
        group, layer = plan.kv_slots[self]
        q, k = map(plan.constant, (self.q_norm, self.k_norm))
        norm = {"q_scale": q, "k_scale": k, "epsilon": self.qk_epsilon}
        return {
            "op": "attention",
            "num_heads": self.num_heads,
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "kv_group": group,
            "kv_layer": layer,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "qk_norm": q and norm | {"normalizes_v": bool(self.normalizes_v) or None},
            "rope": rope_fields(self, plan),
            "position_scale": position_scale_fields(self),
            "sinks": plan.constant(self.sinks),
            "shares_kv": bool(self.shares_kv) or None,
            "qkv": self.qkv,
        }

    def flow(self) -> Flow:
        qkv = () if self.is_whole else qkv_layout(is_global=bool(self.is_global))
        return Flow(reads=None if self.shares_kv else qkv, writes=qkv[:1])

    def on_rank(self, share: Share) -> Fields:
        if self.is_whole:
            return {}
        return {
            "num_heads": len(share.heads),
            "num_kv_heads": len(share.global_kv_heads if self.is_global else share.kv_heads),
            "sinks": g.part_of_vector(self.sinks, share.heads, self.num_heads),
        }

    @property
    def writer(self) -> "Attention":
        """The one whose K and V it attends to."""
        readers = (self.shared_qkv or self.qkv).consumers()
        return next(node for node in readers if isinstance(node, Attention) and not node.shares_kv)

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        q = self._heads(values[self.qkv])[:, : self.num_heads]
        q = scaled_by_position(self, math, self._prepared(math, q, self.q_norm))
        k, v = self.writer.keys_and_values(math, values)
        count, heads, length, _ = q.shape
        math.observe(self, "queries", q)
        math.observe(self, "keys", k)
        math.observe(self, "values", v)
        output = math.zeros(count, length, heads, self.head_size)
        for start in range(0, length, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, length)
            at, window = np.arange(start, stop)[:, None], self.window or length
            behind = at - np.arange(stop)
            is_seen = (behind >= 0) & (behind <= (at % window if self.chunked else window - 1))
            mask = math.put(np.where(is_seen, 0, -np.inf).astype(np.float32))
            for i in range(count):
                seen = k[i, :, :stop], v[i, :, :stop]
                attended = self._attend(math, q[i, :, start:stop], *seen, mask)
                output[i, start:stop] = attended.swapaxes(0, 1)
        return [output.reshape(count, length, -1)]

    def keys_and_values(self, math: Arithmetic, values: Values) -> tuple[Array, Array]:
        """As the cache holds them: [windows, KV heads, length, head size]."""
        kv, count = self._heads(values[self.qkv])[:, self.num_heads :], self.num_kv_heads
        v = (
            math.rms_norm(kv[:, count:], None, self.qk_epsilon)
            if self.normalizes_v
            else kv[:, count:]
        )
        return self._prepared(math, kv[:, :count], self.k_norm), v

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.head_size).swapaxes(1, 2)

    def _prepared(self, math: Arithmetic, x: Array, norm: ir.Value | None) -> Array:
        if norm is not None:
            x = math.rms_norm(x, norm, self.qk_epsilon)
        if self.frequencies is None:
            return x
        return _rotated(math, x, *map(math.put, turns(self, x.shape[2])))

    def _attend(self, math: Arithmetic, q: Array, k: Array, v: Array, mask: Array) -> Array:
        """[heads, queries, head size]. Heads that share a KV head go through one product."""
        scores = (q * self.scale).reshape(len(k), -1, q.shape[2]) @ k.swapaxes(1, 2)
        scores = math.capped(scores, self.soft_cap).reshape(len(q), *mask.shape)
        scores = scores + mask
        if self.sinks is not None:
            sinks = math.weight(self.sinks)[:, None, None] + math.zeros(*q.shape[:2], 1)
            scores = math.xp.concatenate([scores, sinks], axis=-1)
        shares = math.softmax(scores)[..., : mask.shape[1]]
        return (shares.reshape(len(v), -1, v.shape[1]) @ v).reshape(q.shape)


def rope_fields(node: "Attention | Elementwise", plan: Plan) -> Fields | None:
    if node.frequencies is None:
        return None
    return {
        "inverse_frequencies": plan.constant(node.frequencies),
        "magnitude": node.rope_magnitude,
        "long_inverse_frequencies": plan.constant(node.long_frequencies),
        "axes": node.rope_axes and list(node.rope_axes),
    }


def position_scale_fields(node: "Attention | Elementwise") -> Fields | None:
    if node.position_beta is None:
        return None
    offset = node.position_offset or None
    return {"beta": node.position_beta, "period": node.position_period, "offset": offset}


def turns(node: "Attention | Elementwise", length: int) -> tuple[Array, Array]:
    """The cosines and sines, as NumPy arrays [length, frequencies]."""
    is_long = node.long_frequencies is not None and length > node.max_short_length
    frequencies = node.long_frequencies if is_long else node.frequencies
    assert frequencies is not None
    angles = np.outer(np.arange(length, dtype=np.float32), g.parameter_of(frequencies).numpy())
    magnitude = np.float32(node.rope_magnitude)
    return np.cos(angles) * magnitude, np.sin(angles) * magnitude


def scaled_by_position(node: "Attention | Elementwise", math: Arithmetic, x: Array) -> Array:
    if node.position_beta is None:
        return x
    positions = np.arange(x.shape[-2], dtype=np.float32) + (node.position_offset or 0)
    steps = positions[:, None] // node.position_period
    return x * math.put(1 + node.position_beta * np.log1p(steps))


def _rotated(math: Arithmetic, x: Array, cos: Array, sin: Array) -> Array:
    """`x` is [windows, heads, length, head size]."""
    pairs = cos.shape[1]
    a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return math.xp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)
