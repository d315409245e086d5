"""A norm of x + residual. That sum is a second output, where something else reads it."""

import onnx_ir as ir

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
