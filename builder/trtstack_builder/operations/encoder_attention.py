"""Attention of every token to all of its text, in both directions, with no cache."""

import onnx_ir as ir

from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import (
    Fields,
    Flow,
    Input,
    Operation,
    Plan,
    Setting,
    layout_of,
)

HEAD_MULTIPLE, MAX_HEAD_SIZE = 8, 128


class EncoderAttention(Operation):
    x = Input[ir.Value]()  # all of Q, then K, then V
    num_heads = Setting[int]()
    scale = Setting[float]()
    in_int16 = Setting[int | None]()  # for the cpu target, beside quantized weights

    def plan_fields(self, plan: Plan) -> Fields:
        return {
            "op": "encoder_attention",
            "num_heads": self.num_heads,
            "scale": self.scale,
            "in_int16": bool(self.in_int16) or None,
            "qkv": self.x,
        }

    def flow(self) -> Flow:
        return Flow(reads=layout_of(self.x), writes=layout_of(self.x)[:1])

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        windows, length, _ = values[self.x].shape
        parts = values[self.x].reshape(windows, length, 3, self.num_heads, -1)
        q, k, v = (parts[:, :, part].swapaxes(1, 2) for part in range(3))
        mixed = math.softmax(q @ k.swapaxes(2, 3) * self.scale) @ v
        return [mixed.swapaxes(1, 2).reshape(windows, length, -1)]
