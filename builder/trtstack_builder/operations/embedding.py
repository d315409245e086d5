"""A token's row of a table, times a scale, plus its position's row of another."""

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.splits import Share
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting
from trtstack_builder.quantize.formats import Role


class Embedding(Operation):
    table = Input[ir.Value]()
    input_ids = Input[ir.Value]()
    position_table = Input[ir.Value | None]()
    positions = Input[ir.Value | None]()
    second_text_bias = Input[ir.Value | None]()  # for the tokens of a pair's second text
    scale = Setting[float | None]()
    first_token = Setting[int | None]()  # of a rank's table; other ranks' tokens give zeros

    def plan_fields(self, plan: Plan) -> Fields:
        return {
            "op": "embedding",
            "table": self.table,
            "first_token": self.first_token,
            "scale": self.scale,
            "position_table": self.position_table,
            "second_text_bias": plan.constant(self.second_text_bias),
        }

    def flow(self) -> Flow:
        return Flow(is_partial=True)

    def on_rank(self, share: Share) -> Fields:
        dropped = {} if share.is_first else {"position_table": None, "positions": None}
        return {"first_token": share.vocabulary.start, **dropped}

    def role_of(self, matrix: ir.Value) -> Role:
        return "vocabulary" if matrix is self.table else "positions"

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        ids = values[self.input_ids]
        table = g.parameter_of(self.table)
        tokens, places = np.unique(ids.ravel(), return_inverse=True)
        rows = np.concatenate([table.read_rows(token, token + 1) for token in tokens.tolist()])
        scale = np.float32(1 if self.scale is None else self.scale)
        x = rows[places].reshape(*ids.shape, -1) * scale
        if self.position_table is not None:
            x += g.parameter_of(self.position_table).read_rows(0, ids.shape[1])
        return [math.put(x)]
