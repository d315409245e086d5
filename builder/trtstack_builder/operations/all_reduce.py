"""The sum of an activation over all ranks."""

import onnx_ir as ir

from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan


class AllReduce(Operation):
    x = Input[ir.Value]()

    def plan_fields(self, plan: Plan) -> Fields:
        return {"op": "all_reduce", "input": self.x}

    def flow(self) -> Flow:
        return Flow()
