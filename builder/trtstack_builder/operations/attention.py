"""QK norm, RoPE, the write to the KV cache, and causal attention over that cache."""

import onnx_ir as ir

from trtstack_builder.graph.splits import QKV, Share
from trtstack_builder.operations.operation import Fields, Flow, Input, Operation, Plan, Setting


class Attention(Operation):
    qkv = Input[ir.Value]()
    positions = Input[ir.Value]()
    frequencies = Input[ir.Value | None]()
    q_norm = Input[ir.Value | None]()  # the scales of the norms: both or neither
    k_norm = Input[ir.Value | None]()
    long_frequencies = Input[ir.Value | None]()  # for a sequence past max_short_length
    layer = Setting[int]()
    num_heads = Setting[int]()
    num_kv_heads = Setting[int]()
    head_size = Setting[int]()
    scale = Setting[float]()
    soft_cap = Setting[float | None]()
    window = Setting[int | None]()
    rope_magnitude = Setting[float]()  # with frequencies
    max_short_length = Setting[int]()  # with long_frequencies
    position_beta = Setting[float | None]()  # Q times 1 + beta * ln(1 + position // period)
    position_period = Setting[int]()
    qk_epsilon = Setting[float]()  # with the norms
    kv_dtype = Setting[str | None]()  # in place of the engine's
    k_scale = Setting[float | None]()  # of an FP8 cache
    v_scale = Setting[float | None]()

    def plan_fields(self, plan: Plan) -> Fields:
        group, layer = plan.kv_slots[self]
        q, k = map(plan.constant, (self.q_norm, self.k_norm))
        return {
            "op": "attention",
            "num_heads": self.num_heads,
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "kv_group": group,
            "kv_layer": layer,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
            "qk_norm": q and {"q_scale": q, "k_scale": k, "epsilon": self.qk_epsilon},
            "rope": rope_fields(self, plan),
            "position_scale": position_scale_fields(self),
            "qkv": self.qkv,
        }

    def flow(self) -> Flow:
        return Flow(reads=QKV, writes=("heads",))

    def on_rank(self, share: Share) -> Fields:
        return {"num_heads": len(share.heads), "num_kv_heads": len(share.kv_heads)}


def rope_fields(node: Operation, plan: Plan) -> Fields | None:
    fields = node.fields()
    if fields["frequencies"] is None:
        return None
    return {
        "inverse_frequencies": plan.constant(fields["frequencies"]),
        "magnitude": fields["rope_magnitude"],
        "long_inverse_frequencies": plan.constant(fields["long_frequencies"]),
    }


def position_scale_fields(node: Operation) -> Fields | None:
    fields = node.fields()
    if "position_beta" not in fields:
        return None
    return {"beta": fields["position_beta"], "period": fields["position_period"]}
