"""A norm of x + residual. That sum is a second output, where something else reads it."""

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


class Norm(Operation):
    is_row_wise = keeps_layout = True
    x = Input[ir.Value]()
    residual = Input[ir.Value | None]()
    scale = Input[ir.Value]()
    bias = Input[ir.Value | None]()
    kind = Setting[str]()  # "rms" or "layer"
    epsilon = Setting[float]()
    head_size = Setting[int | None]()  # with it, each head is normalized alone, by the same scale

    def plan_fields(self, plan: Plan) -> Fields:
        return {
            "op": "norm",
            "kind": self.kind,
            "epsilon": self.epsilon,
            "head_size": self.head_size,
            "scale": plan.constant(self.scale),
            "bias": plan.constant(self.bias),
            "input": self.x,
            "residual": self.residual,
            "sum": self.outputs[1] if len(self.outputs) > 1 else None,
        }

    def flow(self) -> Flow:
        return Flow(reads=layout_of(self.x), writes=layout_of(self.x))

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        x = values[self.x]
        x = total = x if self.residual is None else x + values[self.residual]
        if self.kind == "layer":
            x = x - x.mean(axis=-1, keepdims=True)
        heads = x.reshape(-1, self.head_size or x.shape[-1])
        y = math.rms_norm(heads, self.scale, self.epsilon).reshape(x.shape)
        return [y if self.bias is None else y + math.weight(self.bias), total][: len(self.outputs)]
