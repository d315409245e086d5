"""The tower of Qwen3-VL and Qwen3.5: any shape of image, with RoPE by row and column."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.parameter import row_range
from trtstack_builder.models.network import ImageUse
from trtstack_builder.models.towers.network import CHANNELS, TowerNetwork, derived, head_size_of
from trtstack_builder.models.towers.vision import Tower, Vision, axial_theta, only_modules, token_id
from trtstack_builder.models.windows import MAX_LAYERS

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
_PROCESSOR = {
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_EPSILON = 1e-6
# The published processors allow four times as many, for which the tower would keep gigabytes free.
_USUAL_MOST_TOKENS = 4096


def _define(net: TowerNetwork, config: Config, taps: Sequence[int]) -> Tower:
    config.refuse_unless(in_channels=CHANNELS)
    hidden, patch = config.size("hidden_size"), config.size("patch_size")
    merge, head_size = config.size("spatial_merge_size"), head_size_of(config, "num_heads")
    frames, name = config.size("temporal_patch_size"), "visual.patch_embed.proj"
    kernel = net.stored(f"{name}.weight", (hidden, CHANNELS, frames, patch, patch))
    dims = hidden, CHANNELS * patch**2  # every frame of an image is the same
    weight = derived(kernel, dims, lambda w: w.sum(axis=2).transpose(0, 2, 3, 1))
    x, deep = net.embed_patches(weight, f"{name}.bias"), []
    for index in range(config.size("depth", most=MAX_LAYERS)):
        name = f"visual.blocks.{index}"
        y = net.layer_norm(f"{name}.norm1", x, _EPSILON)
        x = net.add(x, _attend(net, f"{name}.attn", y, head_size, axial_theta(config, 1e4)))
        y = net.layer_norm(f"{name}.norm2", x, _EPSILON)
        x = net.add(x, net.mlp(config, f"{name}.mlp.linear_fc1", f"{name}.mlp.linear_fc2", y))
        if index in taps:
            name = f"visual.deepstack_merger_list.{taps.index(index)}"
            y = net.layer_norm(f"{name}.norm", net.merge(name, x, merge), _EPSILON)
            deep.append(_project(net, name, y))
    name = "visual.merger"
    x = _project(net, name, net.merge(name, net.layer_norm(f"{name}.norm", x, _EPSILON), merge))
    side = math.isqrt(config.size("num_position_embeddings"))
    table = net.stored("visual.pos_embed.weight", (side * side, hidden))
    return Tower([x, *deep], "grid", side, table)


def _attend(net: TowerNetwork, name: str, x: ir.Value, head_size: int, theta: float) -> ir.Value:
    hidden = g.width_of(x)
    weight = net.stored(f"{name}.qkv.weight", (3 * hidden, hidden))
    bias = net.stored(f"{name}.qkv.bias", (3 * hidden,))

    def project(part: str, first: int, count: int) -> ir.Value:
        rows = (row_range(f"{each.name}.{part}", each, first, count) for each in (weight, bias))
        return net.dense(f"{name}.{part}", x, *rows)

    qk = net.turn_by_place(project("qk", 0, 2 * hidden), head_size, theta)
    y = net.attend(name, [qk, project("v", 2 * hidden, hidden)], head_size)
    return net.biased(f"{name}.proj", y, hidden)


def _project(net: TowerNetwork, name: str, x: ir.Value) -> ir.Value:
    y = net.activate("gelu", net.biased(f"{name}.linear_fc1", x, g.width_of(x)))
    return net.to_decoder(f"{name}.linear_fc2", y, bias=True)


def _rope_sections(text: Config, default: list[int]) -> tuple[int, ...]:
    rope = text.section("rope_scaling" if text.get("rope_scaling") else "rope_parameters")
    rope.refuse_unless(mrope_interleaved=True)
    sections = rope.with_defaults(mrope_section=default).indices("mrope_section")
    if len(sections) != len(default):
        raise rope.error("mrope_section", "must have three numbers")
    return tuple(sections)


def _read(
    config: Config, processor: Config, most: int | None, taps: list[int], use: ImageUse, token: int
) -> Vision:
    own = config.section("vision_config").with_defaults(**_DEFAULTS)
    patch, merge = own.size("patch_size"), own.size("spatial_merge_size")
    processor = processor.with_defaults(**_PROCESSOR)
    processor.refuse_unless(patch_size=patch, merge_size=merge)
    size, area = processor.section("size"), (patch * merge) ** 2
    fewest = processor.size("min_pixels", size.get("shortest_edge", 56 * 56))
    allowed = processor.size("max_pixels", size.get("longest_edge", 28 * 28 * 1280), least=area)
    pixels, notice = min(allowed, (most or _USUAL_MOST_TOKENS) * area), None
    if most is None and pixels < allowed:
        notice = (
            f"images are scaled down to {pixels // area} tokens, where the model's processor "
            f"allows {allowed // area}: --max-image-tokens sets that"
        )
    token = token_id(config, "image_token", token)
    layout = {"sizing": "area", "min_pixels": min(fewest, pixels), "max_pixels": pixels}
    layout |= {"placeholder": token, "token": token}
    naming = only_modules("visual", but="inv_freq$")
    sizes = patch, merge, pixels // area
    return Vision(
        naming, lambda net: _define(net, own, taps), *sizes, token, processor, layout, use, notice
    )


def read_qwen3_vl(config: Config, processor: Config, most: int | None) -> Vision:
    """Some of the tower's layers also add to the decoder's first ones."""
    field = "deepstack_visual_indexes"
    own = config.section("vision_config").with_defaults(**_DEFAULTS, **{field: [8, 16, 24]})
    taps, text = own.indices(field), config.section("text_config")
    if len(set(taps).intersection(range(own.size("depth", most=MAX_LAYERS)))) < len(taps):
        raise own.error(field, "must name different layers of the tower")
    use = ImageUse(len(taps), rope_sections=_rope_sections(text, [24, 20, 20]))
    return _read(config, processor, most, taps, use, 151655)


def read_qwen3_5(config: Config, processor: Config, most: int | None) -> Vision:
    config.section("vision_config").refuse_unless(deepstack_visual_indexes=[])
    use = ImageUse(rope_sections=_rope_sections(config.section("text_config"), [11, 11, 10]))
    return _read(config, processor, most, [], use, 248056)
