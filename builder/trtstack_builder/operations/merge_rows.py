"""In a vision tower: the rows of a token's patches become one, side by side or as their mean."""

import onnx_ir as ir

from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting


class MergeRows(Operation):
    x = Input[ir.Value]()
    count = Setting[int]()
    averages = Setting[int]()

    def plan_fields(self, plan: Plan) -> Fields:
        settings = {"count": self.count, "averages": bool(self.averages)}
        return {"op": "merge_rows", **settings, "input": self.x}

    def flow(self) -> Flow:
        return Flow()
