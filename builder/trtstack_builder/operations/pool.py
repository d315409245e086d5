"""One float32 row for each text, with which an engine that embeds or scores ends."""

import onnx_ir as ir

from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting


class Pool(Operation):
    x = Input[ir.Value]()
    rule = Setting[str | None]()  # "mean" or "max"; with none, x has one row for a text already

    def plan_fields(self, plan: Plan) -> Fields:
        return {"op": "pool", "rule": self.rule, "input": self.x}

    def flow(self) -> Flow:
        return Flow()

    def is_routed_by(self, value: ir.Value) -> bool:
        return self.rule is None
