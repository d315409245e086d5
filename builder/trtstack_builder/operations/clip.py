"""Keeps every number between two bounds."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan


class Clip(Operation):
    is_row_wise = True
    x = Input[ir.Value]()
    bounds = Input[ir.Value]()  # the lowest, then the highest

    def plan_fields(self, plan: Plan) -> Fields:
        lowest, highest = g.parameter_of(self.bounds).numpy().tolist()
        return {"op": "clip", "lowest": lowest, "highest": highest, "input": self.x}

    def flow(self) -> Flow:
        return Flow()
