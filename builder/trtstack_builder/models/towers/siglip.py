"""SigLIP's encoder, and the two models that put it before a decoder: Idefics 3 and Gemma 3."""

import math

import onnx_ir as ir

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.parameter import concatenated
from trtstack_builder.models.network import ImageUse
from trtstack_builder.models.towers.network import CHANNELS, TowerNetwork, derived, head_size_of
from trtstack_builder.models.towers.vision import Tower, Vision, only_modules, token_id
from trtstack_builder.models.windows import MAX_LAYERS

_NAME = "vision_model"
_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_NORMALIZED = {"image_mean": [0.5] * CHANNELS, "image_std": [0.5] * CHANNELS}


def _encode(net: TowerNetwork, config: Config) -> Tower:
    """Its one feature still has a row for each patch."""
    config.refuse_unless(num_channels=CHANNELS)
    hidden, patch = config.size("hidden_size"), config.size("patch_size")
    head_size, epsilon = head_size_of(config, "num_attention_heads"), _epsilon(config)
    name = f"{_NAME}.embeddings.patch_embedding"
    kernel = net.stored(f"{name}.weight", (hidden, CHANNELS, patch, patch))
    weight = derived(kernel, (hidden, CHANNELS * patch**2), lambda w: w.transpose(0, 2, 3, 1))
    x = net.embed_patches(weight, f"{name}.bias")
    for index in range(config.size("num_hidden_layers", most=MAX_LAYERS)):
        name = f"{_NAME}.encoder.layers.{index}"
        y = net.layer_norm(f"{name}.layer_norm1", x, epsilon)
        x = net.add(x, _attend(net, f"{name}.self_attn", y, hidden, head_size))
        y = net.layer_norm(f"{name}.layer_norm2", x, epsilon)
        x = net.add(x, net.mlp(config, f"{name}.mlp.fc1", f"{name}.mlp.fc2", y))
    side = config.size("image_size") // patch
    table = net.stored(f"{_NAME}.embeddings.position_embedding.weight", (side * side, hidden))
    return Tower([net.layer_norm(f"{_NAME}.post_layernorm", x, epsilon)], "grid", side, table)


def _attend(net: TowerNetwork, name: str, x: ir.Value, hidden: int, head_size: int) -> ir.Value:
    weight, bias = (
        concatenated(
            f"{name}.qkv.{kind}", [net.stored(f"{name}.{p}_proj.{kind}", dims) for p in "qkv"]
        )
        for kind, dims in (("weight", (hidden, hidden)), ("bias", (hidden,)))
    )
    y = net.attend(name, [net.dense(f"{name}.qkv", x, weight, bias)], head_size)
    return net.biased(f"{name}.out_proj", y, hidden)


def _epsilon(config: Config) -> float:
    return config.positive("layer_norm_eps", 1e-6)


def _tokens_of_a_square(config: Config, merge_size: int, most: int | None) -> int:
    side, rest = divmod(config.size("image_size"), config.size("patch_size") * merge_size)
    if rest:
        raise config.error("image_size", "is not a whole number of tokens")
    if most is not None and most < side * side:
        raise BuildError(f"--max-image-tokens is {most}, but this model needs {side * side}")
    return side * side


def read_idefics3(config: Config, processor: Config, most: int | None) -> Vision:
    """An image is cut into tiles, and a small copy of the whole follows them."""
    own = config.section("vision_config")
    own = own.with_defaults(**_DEFAULTS, hidden_size=1152, num_attention_heads=16, patch_size=32)
    processor = processor.with_defaults(**_NORMALIZED, resample=1)
    merge, tile = config.size("scale_factor", 2), own.size("image_size")
    processor.refuse_unless(max_image_size={"longest_edge": tile})
    tokens, token = _tokens_of_a_square(own, merge, most), token_id(config, "image_token", 128257)
    edge = processor.section("size").size("longest_edge", 4 * tile)
    splits = processor.flag("do_image_splitting", True)
    if most is not None and (across := math.isqrt(most // tokens - 1)) * tile < edge:
        splits, edge = splits and across > 1, across * tile if across > 1 else edge

    def define(net: TowerNetwork) -> Tower:
        tower = _encode(net, own)
        x = net.merge("connector", tower.features[0], merge)
        x = net.to_decoder("connector.modality_projection.proj", x, bias=False)
        return tower._replace(features=[x])

    layout = {"sizing": "tiles", "side": tile, "longest_edge": edge, "splits": splits}
    layout |= {"placeholder": token, "token": token}
    naming, patch = only_modules("vision_model|connector"), own.size("patch_size")
    return Vision(naming, define, patch, merge, tokens, token, processor, layout)


def read_gemma3(config: Config, processor: Config, most: int | None) -> Vision:
    """An image is stretched to a square, and its tokens see each other in every layer."""
    own = config.section("vision_config")
    own = own.with_defaults(**_DEFAULTS, hidden_size=768, num_attention_heads=12, patch_size=16)
    processor = processor.with_defaults(**_NORMALIZED, resample=2)
    side, patch = own.size("image_size"), own.size("patch_size")
    processor.refuse_unless(do_pan_and_scan=False, size={"height": side, "width": side})
    merge = max(1, side // patch // math.isqrt(config.size("mm_tokens_per_image", 256)))
    tokens = _tokens_of_a_square(own, merge, most)

    def define(net: TowerNetwork) -> Tower:
        tower, name = _encode(net, own), "multi_modal_projector"
        x = net.merge(f"{name}.avg_pool", tower.features[0], merge, averages=True)
        x = net.rms_norm(f"{name}.mm_soft_emb_norm", x, _epsilon(own), offset=1)
        dims = net.dims.hidden_size, own.size("hidden_size")
        weight = net.stored(f"{name}.mm_input_projection_weight", dims[::-1])
        return tower._replace(features=[net.dense(name, x, derived(weight, dims, lambda w: w.T))])

    token, begin = token_id(config, "image_token", 262144), token_id(config, "boi_token", 255999)
    layout = {"sizing": "square", "side": side, "placeholder": begin, "token": token}
    layout |= {"marks": [begin, token_id(config, "eoi_token", 256000)], "margin": "\n\n"}
    naming = only_modules(
        "vision_tower|multi_modal_projector",
        (r"^vision_tower\.(vision_model\.)?", f"{_NAME}."),
        but=r"position_ids$|\.head\.",
    )
    use = ImageUse(lookahead=tokens, global_lookahead=tokens)
    return Vision(naming, define, patch, merge, tokens, token, processor, layout, use)
