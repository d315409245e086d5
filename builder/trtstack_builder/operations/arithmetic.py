"""What operations compute with in float32, with nothing rounded, for calibration and `eval`.

An activation is [windows, length, width], and each window starts at position 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g

if TYPE_CHECKING:
    from trtstack_builder.operations.operation import Operation

Array = Any  # a NumPy array or a PyTorch tensor, used only in ways that both understand
Values = dict[ir.Value, Array]  # the token ids among them are a NumPy array
# Sees a Linear's or the Experts' "input", or an Attention's "queries", "keys" and "values".
Observer = Callable[["Operation", str, Array], None]

_CHUNK_ELEMENTS = 1 << 22  # of a matrix, read at once
# Abramowitz and Stegun's 7.1.26, good to 1.5e-7: NumPy has no erf.
_ERF_STEP, _ERF_TERMS = (
    0.3275911,
    (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592),
)


class Processor(Protocol):
    xp: Any  # numpy or torch

    def put(self, array: NDArray[Any]) -> Array: ...
    def get(self, array: Array) -> NDArray[Any]: ...
    def zeros(self, *shape: int) -> Array: ...


class Arithmetic:
    """Holds the weights of the nodes that have used it, so it should last for only a few."""

    def __init__(self, processor: Processor, observe: Observer = lambda *_: None) -> None:
        self.xp, self.observe = processor.xp, observe
        self.put, self.get, self.zeros = processor.put, processor.get, processor.zeros
        self._weights: Values = {}

    def weight(self, value: ir.Value) -> Array:
        if value not in self._weights:
            parameter, start = g.parameter_of(value), 0
            self._weights[value] = whole = self.zeros(*parameter.dims)
            for chunk in parameter.chunks(max(1, _CHUNK_ELEMENTS // parameter.columns)):
                whole[start : start + len(chunk)] = self.put(chunk)
                start += len(chunk)
        return self._weights[value]

    def rms_norm(self, x: Array, scale: ir.Value | None, epsilon: float) -> Array:
        rms = self.xp.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
        return x / rms if scale is None else x / rms * self.weight(scale)

    def activated(self, y: Array, activation: str, *, gated: bool) -> Array:
        xp, x = self.xp, y[:, 0::2] if gated else y
        match activation:
            case "identity":
                pass
            case "silu":
                x = x / (1 + xp.exp(-x))
            case "relu":
                x = x * (x > 0)
            case "relu2":
                x = x * x * (x > 0)
            case "sigmoid":
                x = 0.5 + 0.5 * xp.tanh(x / 2)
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

    def capped(self, x: Array, cap: float | None) -> Array:
        return x if cap is None else cap * self.xp.tanh(x / cap)

    def softmax(self, scores: Array) -> Array:
        shares = self.xp.exp(scores - self.xp.amax(scores, axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        return shares
