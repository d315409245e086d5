"""The block for a mixture of experts, and the kinds of it that several families share."""

from dataclasses import dataclass

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.splits import WHOLE
from trtstack_builder.limits import MAX_EXPERTS
from trtstack_builder.models.blocks import GatedMlp
from trtstack_builder.models.network import ACTIVATIONS, Network

_MAX_GROUPS = 32


@dataclass(frozen=True)
class Mixture:
    """All of a model's mixtures have the same sizes."""

    config: Config
    num_experts: int
    top_k: int
    width: int  # of each expert
    normalize: bool  # whether the chosen experts' weights are rescaled to sum to 1
    # For sigmoid routing, in place of a softmax: how many groups, and how many a token may use.
    groups: tuple[int, int] | None = None
    scale: float = 1.0  # of the routed experts' sum
    shared_width: int = 0  # of an MLP that every token runs as well

    def __call__(self, net: Network, name: str, x: ir.Value) -> ir.Value:
        y = net.experts(
            name,
            x,
            net.linear(f"{name}.gate", x, self.num_experts, WHOLE, bias=False),
            self.config.choice("hidden_act", ACTIVATIONS, "silu"),
            normalize=self.normalize,
            groups=self.groups,
        )
        if self.scale != 1:
            y = net.scale(y, self.scale)
        if self.shared_width:
            y = net.add(y, GatedMlp(self.config, is_shared=True)(net, f"{name}.shared_experts", x))
        return y


def softmax_mixture(config: Config, default_count: int = 8) -> Mixture:
    """Mixtral's."""
    count = config.size("num_local_experts", default_count, most=MAX_EXPERTS)
    top_k = config.size("num_experts_per_tok", 2, most=count)
    return Mixture(config, count, top_k, config.size("intermediate_size"), normalize=True)


def sigmoid_mixture(config: Config) -> Mixture:
    """DeepSeek-V3's, from the fields that it and its followers have."""
    config.refuse_unless(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    field = "n_routed_experts" if config.get("num_local_experts") is None else "num_local_experts"
    count = config.size(field, most=MAX_EXPERTS)
    num_groups = config.size("n_group", most=_MAX_GROUPS)
    if count % num_groups or count < 2 * num_groups:
        raise config.error("n_group", f"must divide the {count} experts into groups of 2 or more")
    top_groups = config.size("topk_group", most=num_groups)
    width = config.size("moe_intermediate_size")
    return Mixture(
        config,
        count,
        config.size("num_experts_per_tok", most=count // num_groups * top_groups),
        width,
        normalize=config.flag("norm_topk_prob", False),
        groups=(num_groups, top_groups),
        scale=config.positive("routed_scaling_factor"),
        shared_width=width * config.size("n_shared_experts"),
    )
