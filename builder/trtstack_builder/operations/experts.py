"""Each row's best few gated MLPs, as its router's logits choose and weigh them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.splits import Share
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting
from trtstack_builder.quantize.formats import Role

VECTORS = ("gate_up_bias", "down_bias", "expert_scales")
CLAMP_FIELDS = ("limit", "alpha", "up_offset")


class Experts(Operation):
    is_row_wise = True
    x = Input[ir.Value]()
    router_logits = Input[ir.Value]()
    selection_bias = Input[ir.Value | None]()  # with it, routing is by sigmoid and not by softmax
    addend = Input[ir.Value | None]()  # such as a shared expert's output
    # These three are flat vectors, with one expert's numbers after another's.
    gate_up_bias = Input[ir.Value | None]()
    down_bias = Input[ir.Value | None]()
    expert_scales = Input[ir.Value | None]()  # of each one's output
    matrices = Input[tuple[ir.Value, ...]](repeats=True)  # gate_up, down, gate_up, down, ...
    num_experts = Setting[int]()  # on all ranks
    first_expert = Setting[int | None]()  # of those that a rank holds
    copies = Setting[int | None]()  # in a hollow build, how many experts its only one stands for
    top_k = Setting[int]()
    normalize = Setting[int]()  # whether the chosen experts' weights are rescaled to sum to 1
    num_groups = Setting[int]()  # these two go with a selection bias
    top_groups = Setting[int]()
    scale = Setting[float | None]()  # of the experts' sum, before the addend
    activation = Setting[str]()
    is_ungated = Setting[int | None]()  # whether gate_up makes only what the activation takes
    clamp = Setting[Sequence[float] | None]()  # GateClamp's limit, alpha and up_offset
    weighs_input = Setting[int | None]()  # whether the router's weight applies before the expert

    @property
    def held(self) -> list[tuple[ir.Value, ir.Value]]:
        """Each expert's gate_up and down."""
        return list(zip(*self.stacks(), strict=True))

    def plan_fields(self, plan: Plan) -> Fields:
        sigmoid = self.selection_bias and {
            "selection_bias": plan.constant(self.selection_bias),
            "num_groups": self.num_groups,
            "top_groups": self.top_groups,
        }
        experts = [{"gate_up": gate_up, "down": down} for gate_up, down in self.held]
        return {
            "op": "experts",
            "experts": experts * (self.copies or 1),
            "first_expert": self.first_expert,
            "num_experts": self.num_experts,
            "top_k": self.top_k,
            "normalize": bool(self.normalize),
            "sigmoid": sigmoid,
            "scale": self.scale,
            "activation": self.activation,
            "gated": False if self.is_ungated else None,
            "clamp": self.clamp and dict(zip(CLAMP_FIELDS, self.clamp, strict=True)),
            "weighs_input": bool(self.weighs_input) or None,
            **{name: plan.constant(getattr(self, name)) for name in VECTORS},
            "router_logits": self.router_logits,
            "input": self.x,
            "addend": self.addend,
        }

    def flow(self) -> Flow:
        return Flow(is_partial=True, partial_inputs=() if self.addend is None else (self.addend,))

    def on_rank(self, share: Share) -> Fields:
        own, width, count = share.experts, share.expert_mlp, self.num_experts
        held = range(1) if self.copies else own
        gate_and_up = slice(2 * width.start, 2 * width.stop)
        return {
            "matrices": self.matrices[2 * held.start : 2 * held.stop],
            "copies": self.copies and len(own),
            "first_expert": own.start,
            "gate_up_bias": g.part_of_vector(self.gate_up_bias, own, count, gate_and_up),
            # The sum over ranks must count it once.
            "down_bias": None if width.start else g.part_of_vector(self.down_bias, own, count),
            "expert_scales": g.part_of_vector(self.expert_scales, own, count),
        }

    def role_of(self, matrix: ir.Value) -> Role:
        return "expert"

    def is_routed_by(self, value: ir.Value) -> bool:
        return value is self.router_logits

    def stacks(self) -> list[tuple[ir.Value, ...]]:
        return [self.matrices[0::2], self.matrices[1::2]]

    def calibrated_matrices(self) -> Sequence[ir.Value]:
        """All experts count as reading every token."""
        return self.matrices[0::2]

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        x, logits = values[self.x], values[self.router_logits]
        math.observe(self, "input", x)
        put, rows = math.put, x.reshape(-1, x.shape[-1])
        chosen, shares = self._route(math, logits.reshape(len(rows), -1))
        output = math.zeros(*rows.shape)
        for expert in range(len(self.held)):
            if (is_chosen := chosen == expert).any():
                tokens = put(np.flatnonzero(is_chosen.any(axis=1)))
                weights = put(shares[is_chosen][:, None])
                before, after = (weights, 1) if self.weighs_input else (1, weights)
                output[tokens] += self._run(math, expert, rows[tokens] * before) * after
        y = output.reshape(x.shape) * (self.scale or 1)
        return [y if self.addend is None else y + values[self.addend]]

    def _run(self, math: Arithmetic, expert: int, x: Array) -> Array:
        def own(vector: ir.Value | None, neutral: float) -> Array:
            if vector is None:
                return neutral
            return math.weight(vector).reshape(self.num_experts, -1)[expert]

        gate_up, down = self.matrices[2 * expert : 2 * expert + 2]
        y = x @ math.weight(gate_up).T + own(self.gate_up_bias, 0)
        if self.clamp:
            limit, alpha, up_offset = self.clamp
            y[:, 0::2] = y[:, 0::2].clip(max=limit) * alpha
            y[:, 1::2] = (y[:, 1::2].clip(-limit, limit) + up_offset) / alpha
        y = math.activated(y, self.activation, gated=not self.is_ungated) @ math.weight(down).T
        return (y + own(self.down_bias, 0)) * own(self.expert_scales, 1)

    def _route(self, math: Arithmetic, logits: Array) -> tuple[Array, Array]:
        """Each row's experts and their weights, as NumPy arrays."""
        if self.selection_bias is None:
            keys = shares = math.get(math.softmax(logits))
        else:
            shares = math.get(1 / (1 + math.xp.exp(-logits)))
            keys = shares + g.parameter_of(self.selection_bias).numpy()
            groups = keys.reshape(len(keys), self.num_groups, -1)  # a view
            order = np.argsort(-np.sort(groups)[..., -2:].sum(axis=2), kind="stable")
            np.put_along_axis(groups, order[:, self.top_groups :, None], -np.inf, axis=1)
        chosen = np.argsort(-keys, kind="stable")[:, : self.top_k]
        shares = np.take_along_axis(shares, chosen, axis=1)
        if self.normalize:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return chosen, shares
