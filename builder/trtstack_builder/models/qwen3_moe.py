"""Qwen3-MoE: Qwen3 with many narrow experts, in all layers or some."""

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.models import qwen2
from trtstack_builder.models.decoder import MAX_EXPERTS, Decoder, Mixture, decoder_family
from trtstack_builder.models.rope import shared_rope
from trtstack_builder.models.windows import same_window


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**qwen2.DEFAULTS | {"num_key_value_heads": 4})
    config.refuse_unless(dual_chunk_attention_config=None, shared_expert_intermediate_size=0)
    windows = same_window(config, qwen2.window_in_use(config))
    bias = config.flag("attention_bias", False)
    return Decoder(
        config,
        windows,
        shared_rope(config),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        mixture=_mixture(config, len(windows)),
    )


def _mixture(config: Config, depth: int) -> Mixture | None:
    field = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    count = config.size(field, 128, least=0, most=MAX_EXPERTS)
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    layers = [layer for layer in range(step - 1, depth, step) if layer not in dense]
    if not (count and layers):
        return None
    return Mixture(
        layers,
        num_experts=count,
        top_k=config.size("num_experts_per_tok", 8, most=count),
        width=config.size("moe_intermediate_size", 768),
        normalize=config.flag("norm_topk_prob", False),
    )


FAMILY = decoder_family("Qwen3MoeForCausalLM", "qwen3_moe", describe)
