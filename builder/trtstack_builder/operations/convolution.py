"""A short causal convolution of each column, whose state is a sequence's last few inputs."""

import onnx_ir as ir

from trtstack_builder import graph as g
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


class Convolution(Operation):
    keeps_layout = True
    x = Input[ir.Value]()
    bias = Input[ir.Value | None]()
    taps = Input[tuple[ir.Value, ...]](repeats=True)  # vectors; the last is of the token itself
    activation = Setting[str]()

    def plan_fields(self, plan: Plan) -> Fields:
        return {
            "op": "convolution",
            "taps": [plan.constant(tap) for tap in self.taps],
            "bias": plan.constant(self.bias),
            "activation": self.activation,
            "state_offset": plan.state((len(self.taps) - 1) * g.width_of(self.x)),
            "input": self.x,
        }

    def flow(self) -> Flow:
        return Flow(reads=layout_of(self.x), writes=layout_of(self.x))

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        x = values[self.x]
        y = x * math.weight(self.taps[-1]) + (0 if self.bias is None else math.weight(self.bias))
        for back in range(1, len(self.taps)):
            y[:, back:] += x[:, :-back] * math.weight(self.taps[-1 - back])
        return [math.activated(y, self.activation, gated=False)]
