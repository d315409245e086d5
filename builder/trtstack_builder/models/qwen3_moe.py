"""Qwen3-MoE: Qwen3 with many narrow experts, in all layers or some."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.limits import MAX_EXPERTS
from trtstack_builder.models import qwen2, qwen3
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm
from trtstack_builder.models.decoder import Decoder, decoder_family
from trtstack_builder.models.experts import Mixture
from trtstack_builder.models.windows import same_window


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**qwen2.DEFAULTS | {"num_key_value_heads": 4})
    config.refuse_unless(shared_expert_intermediate_size=0)
    attentions = qwen3.attentions(config, same_window(config, qwen2.window_in_use(config)))
    norm = RmsNorm(config)
    return Decoder(config, [Layer(norm, a, _mlp(config, i)) for i, a in enumerate(attentions)])


def _mlp(config: Config, layer: int) -> GatedMlp | Mixture:
    field = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    count = config.size(field, 128, least=0, most=MAX_EXPERTS)
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    if not count or (layer + 1) % step or layer in dense:
        return GatedMlp(config)
    top_k = config.size("num_experts_per_tok", 8, most=count)
    width = config.size("moe_intermediate_size", 768)
    return Mixture(config, count, top_k, width, normalize=config.flag("norm_topk_prob", False))


FAMILY = decoder_family("Qwen3MoeForCausalLM", "qwen3_moe", describe)
