"""An image's rows take their features from a step, in place of `x` or added to it."""

import onnx_ir as ir

from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting


class ImageInput(Operation):
    x = Input[ir.Value | None]()  # a tower's first operation has none
    first = Setting[int]()  # of the features' columns
    adds = Setting[int | None]()

    def plan_fields(self, plan: Plan) -> Fields:
        return {"op": "image_input", "first": self.first, "adds": bool(self.adds), "input": self.x}

    def flow(self) -> Flow:
        return Flow()

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        assert self.x is not None
        return [values[self.x]]  # calibration and `eval` have only text
