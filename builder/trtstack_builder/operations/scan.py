"""Linear attention, whose state is a matrix for each head: Gated DeltaNet's, or Mamba2's."""

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.splits import STATE_VALUES, Share
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting

_NORM_EPSILON = 1e-6


class Scan(Operation):
    x = Input[ir.Value]()  # all of q, then k, then v
    rates = Input[ir.Value]()  # of all ranks' heads: each one's rate and, for a delta, its strength
    log_decay = Input[ir.Value]()
    step_bias = Input[ir.Value]()
    skip = Input[ir.Value | None]()
    rule = Setting[str]()  # "gated_delta" or "mamba2"
    num_groups = Setting[int]()
    group_heads = Setting[int]()
    key_size = Setting[int]()
    first_head = Setting[int | None]()
    least_step = Setting[float | None]()

    def plan_fields(self, plan: Plan) -> Fields:
        return {
            "op": "scan",
            "rule": self.rule,
            "num_groups": self.num_groups,
            "num_heads": self.num_groups * self.group_heads,
            "key_size": self.key_size,
            "first_head": self.first_head,
            "log_decay": plan.constant(self.log_decay),
            "step_bias": plan.constant(self.step_bias),
            "skip": plan.constant(self.skip),
            "least_step": self.least_step,
            "state_offset": plan.state(self.key_size * g.width_of(self.output)),
            "qkv": self.x,
            "rates": self.rates,
        }

    def flow(self) -> Flow:
        return Flow(reads=None, writes=STATE_VALUES)

    def on_rank(self, share: Share) -> Fields:
        groups = share.state_groups
        return {"num_groups": len(groups), "first_head": groups.start * self.group_heads}

    def is_routed_by(self, value: ir.Value) -> bool:
        return value is self.rates

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        xp, x, size, is_delta = math.xp, values[self.x], self.key_size, self.rule == "gated_delta"
        groups, heads = (*x.shape[:2], self.num_groups), self.group_heads
        width = self.num_groups * size
        q, k = (x[..., at : at + width].reshape(*groups, 1, 1, size) for at in (0, width))
        v, rates = x[..., 2 * width :].reshape(*groups, heads, 1, -1), values[self.rates]
        rates = rates.reshape(*groups, heads, 1, -1)

        def by_head(vector: ir.Value) -> Array:
            return math.weight(vector).reshape(-1, heads, 1, 1)

        zero = math.put(np.zeros(1, np.float32))
        step = xp.logaddexp(rates[..., :1] + by_head(self.step_bias), zero)
        strength = step = step.clip(min=self.least_step or 0)
        decay = xp.exp(-xp.exp(by_head(self.log_decay)) * step)
        if is_delta:
            q, k = (math.rms_norm(each, None, _NORM_EPSILON / size) for each in (q, k))
            q, k = q / size, k * size**-0.5
            strength = math.activated(rates[..., 1:], "sigmoid", gated=False)
        y = v * (0 if self.skip is None else by_head(self.skip))
        state = math.zeros(len(x), self.num_groups, heads, size, v.shape[-1])
        for t in range(x.shape[1]):
            state *= decay[:, t]
            update = v[:, t] - k[:, t] @ state if is_delta else v[:, t]
            state += k[:, t].swapaxes(-1, -2) * (update * strength[:, t])
            y[:, t] += q[:, t] @ state
        return [y.reshape(*x.shape[:2], -1)]
