"""The logits of a draft head's smaller vocabulary, in the places of the model's own."""

import onnx_ir as ir

from trtstack_builder.graph.splits import VOCABULARY
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan

_ABSENT = -1e4  # the logit of a token that the head lacks


class SpreadLogits(Operation):
    is_row_wise = True
    x = Input[ir.Value]()
    columns = Input[ir.Value]()  # for each token: 1 + its column of x, or 0

    def plan_fields(self, plan: Plan) -> Fields:
        columns = plan.constant(self.columns)
        return {"op": "spread_logits", "columns": columns, "absent": _ABSENT, "input": self.x}

    def flow(self) -> Flow:
        return Flow(writes=VOCABULARY)
