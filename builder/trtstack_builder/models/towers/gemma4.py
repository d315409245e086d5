"""Gemma 4's tower: layers like its decoder's, over a budget of patches in any shape."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.checkpoint.config import Config
from trtstack_builder.graph.parameter import constant, reordered, scaled
from trtstack_builder.models.network import ACTIVATIONS, ImageUse
from trtstack_builder.models.towers.network import CHANNELS, TowerNetwork, derived, head_size_of
from trtstack_builder.models.towers.vision import Tower, Vision, axial_theta, only_modules, token_id
from trtstack_builder.models.windows import MAX_LAYERS
from trtstack_builder.operations import Elementwise, Norm

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "rms_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class _Layer:
    net: TowerNetwork
    config: Config
    name: str

    def __call__(self, x: ir.Value) -> ir.Value:
        y = self._attend(self._norm("input_layernorm", x))
        x = self.net.add(x, self._norm("post_attention_layernorm", y))
        y = self._mlp(self._norm("pre_feedforward_layernorm", x))
        return self.net.add(x, self._norm("post_feedforward_layernorm", y))

    def _norm(self, part: str, x: ir.Value) -> ir.Value:
        return self.net.rms_norm(f"{self.name}.{part}", x, self.config.positive("rms_norm_eps"))

    def _project(
        self, part: str, x: ir.Value, dims: tuple[int, int], order: list[int] | None = None
    ) -> ir.Value:
        net, name = self.net, f"{self.name}.{part}_proj"
        weight = net.stored(f"{name}.linear.weight", dims)
        weight = weight if order is None else reordered(weight, np.array(order))
        if not self.config.flag("use_clipped_linears", False):
            return net.dense(name, x, weight)
        return net.clip(f"{name}.output", net.dense(name, net.clip(f"{name}.input", x), weight))

    def _attend(self, x: ir.Value) -> ir.Value:
        net, config, name = self.net, self.config, f"{self.name}.self_attn"
        size = head_size_of(config, "num_attention_heads", config.size("head_dim"))
        dims, epsilon = (g.width_of(x), g.width_of(x)), config.positive("rms_norm_eps")
        # As stored, a head's first half turns by the column and its second by the row, each alone.
        order = np.arange(size).reshape(4, -1)[[2, 0, 3, 1]].ravel()

        def turned(part: str) -> ir.Value:
            y = self._project(f"self_attn.{part}", x, dims, order.tolist())
            scale = net.constant(
                reordered(net.stored(f"{name}.{part}_norm.weight", (size,)), order)
            )
            norm = f"{name}.{part}_norm"
            y = net.apply(Norm, norm, y, scale=scale, kind="rms", epsilon=epsilon, head_size=size)
            return net.turn_by_place(y, size, axial_theta(config, 100))

        q, k, v = turned("q"), turned("k"), self._project("self_attn.v", x, dims)
        v = net.head_norm(f"{name}.v_norm", v, epsilon, None, size)
        return self._project("self_attn.o", net.attend(name, [q, k, v], size, scale=1.0), dims)

    def _mlp(self, x: ir.Value) -> ir.Value:
        dims = self.config.size("intermediate_size"), g.width_of(x)
        activation = self.config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
        gate = self.net.activate(activation, self._project("mlp.gate", x, dims))
        y = self.net.multiply(gate, self._project("mlp.up", x, dims))
        return self._project("mlp.down", y, dims[::-1])


def _define(net: TowerNetwork, config: Config, max_tokens: int) -> Tower:
    config.refuse_unless(num_key_value_heads=config.size("num_attention_heads"))
    hidden, merge = config.size("hidden_size"), config.size("pooling_kernel_size")
    dims, name = (hidden, CHANNELS * config.size("patch_size") ** 2), "vision_tower.patch_embedder"
    x = net.embed_patches(net.stored(f"{name}.input_proj.weight", dims), None)
    for index in range(config.size("num_hidden_layers", most=MAX_LAYERS)):
        x = _Layer(net, config, f"vision_tower.encoder.layers.{index}")(x)
    x = _standardized(net, config, net.merge("vision_tower.pooler", x, merge, averages=True))
    x = net.rms_norm("embed_vision.norm", x, config.positive("rms_norm_eps"), offset=None)
    x = net.to_decoder("embed_vision.embedding_projection", x, bias=False)

    stored_side = config.size("position_embedding_size")
    side = min(stored_side, max_tokens * merge)  # no image reaches the rest
    table = net.stored(f"{name}.position_embedding_table", (2, stored_side, hidden))
    return Tower([x], "axes", side, derived(table, (2 * side, hidden), lambda t: t[:, :side]))


def _standardized(net: TowerNetwork, config: Config, x: ir.Value) -> ir.Value:
    """(x * sqrt(width) - bias) * scale, with one rounding."""
    name, width = "vision_tower.std", g.width_of(x)
    gains, bias = constant(f"{name}_scale", width, 1), None
    if config.flag("standardize", False):
        gains = net.stored(f"{name}_scale", (width,))
        bias = net.constant(scaled(scaled(net.stored(f"{name}_bias", (width,)), gains), -1))
    return net.apply(Elementwise, name, x, gains=net.constant(scaled(gains, width**0.5)), bias=bias)


def read_gemma4(config: Config, processor: Config, most: int | None) -> Vision:
    """In the larger models, an image's tokens see each other in the layers that have a window."""
    if not config.get("vision_config"):
        raise config.error("vision_config", "describes no tower")
    own = config.section("vision_config").with_defaults(**_DEFAULTS)
    patch, merge = own.size("patch_size"), own.size("pooling_kernel_size")
    processor.refuse_unless(
        patch_size=patch, pooling_kernel_size=merge, do_rescale=True, do_normalize=False
    )
    budget, text = processor.size("max_soft_tokens", 280), config.section("text_config")
    tokens = min(budget, most or budget)
    halves = [0.5] * CHANNELS  # the model itself does this
    normalized = processor.with_fields(do_normalize=True, image_mean=halves, image_std=halves)
    token = token_id(config, "image_token", 258880)
    marks = [token_id(config, "boi_token", 255999), token_id(config, "eoi_token", 258882)]
    layout = {"sizing": "budget", "max_tokens": tokens, "placeholder": token, "token": token}
    vision = Vision(
        only_modules("vision_tower|embed_vision", but="inv_freq$"),
        lambda net: _define(net, own, tokens),
        patch,
        merge,
        tokens,
        text.size("pad_token_id", 0, least=0),  # whose per-layer embeddings an image's tokens get
        normalized.with_defaults(resample=3),
        layout | {"marks": marks},
    )
    is_two_way = text.get("use_bidirectional_attention") == "vision"
    return dataclasses.replace(vision, use=ImageUse(lookahead=tokens)) if is_two_way else vision
