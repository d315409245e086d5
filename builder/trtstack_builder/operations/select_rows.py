"""The rows of those tokens that want logits."""

import onnx_ir as ir

from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, layout_of


class SelectRows(Operation):
    keeps_layout = True
    x = Input[ir.Value]()
    rows = Input[ir.Value]()

    def plan_fields(self, plan: Plan) -> Fields:
        return {"op": "select_rows", "input": self.x}

    def flow(self) -> Flow:
        return Flow(reads=layout_of(self.x), writes=layout_of(self.x))

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        return [values[self.x]]  # every token is wanted
