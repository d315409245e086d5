"""Graphs that are not fully fused: with passes turned off, or of families that are not shipped."""

import dataclasses

from trtstack_builder import models, passes
from trtstack_builder.graph.splits import by_inputs, by_outputs
from trtstack_builder.models.blocks import GatedMlp, Layer, RmsNorm, SelfAttention
from trtstack_builder.models.decoder import NAMING, Decoder, decoder_family
from trtstack_builder.models.rope import shared_rope

# Between them they have every kind of node that a Network emits.
FAMILIES = ("cohere2", "gemma2", "gpt2", "ministral3", "phi3", "qwen3_moe", "bitnet", "phi")


def turn_off(monkeypatch, fusions=passes.FUSIONS):
    """Also lets the families of this file be built."""
    monkeypatch.setattr(passes, "FUSIONS", [f for f in passes.FUSIONS if f not in fusions])
    monkeypatch.setattr(models, "FAMILIES", (*models.FAMILIES, _BITNET, _PHI))


def _attend(net, name, x, block):
    q, k, v = block.project(net, name, x)
    return net.attention(name, net.rotate(q, block.rope), net.rotate(k, block.rope), v)


class _BitNetLayer(Layer):
    """It has a norm over all heads' results, and one over all of the MLP's columns."""

    def __call__(self, net, name, x):
        attention, mlp, width = f"{name}.self_attn", f"{name}.mlp", net.dims.hidden_size
        y = _attend(net, attention, self.norm(net, f"{name}.input_layernorm", x), self.attention)
        y = self.norm(net, f"{attention}.attn_sub_norm", y)
        x = net.add(x, net.linear(f"{attention}.o_proj", y, width, by_inputs("heads"), bias=False))
        gate, up = self.mlp.project(net, mlp, self.norm(net, f"{name}.post_attention_layernorm", x))
        gate = net.activate("relu", gate)
        y = self.norm(net, f"{mlp}.ffn_sub_norm", net.multiply(net.multiply(gate, gate), up))
        return net.add(x, net.linear(f"{mlp}.down_proj", y, width, by_inputs("mlp"), bias=False))


class _PhiLayer(Layer):
    def __call__(self, net, name, x):
        y, dims = self.norm(net, f"{name}.input_layernorm", x), net.dims
        a = _attend(net, f"{name}.self_attn", y, self.attention)
        a = net.linear(
            f"{name}.self_attn.dense", a, dims.hidden_size, by_inputs("heads"), bias=True
        )
        y = net.linear(f"{name}.mlp.fc1", y, dims.intermediate_size, by_outputs("mlp"), bias=True)
        y = net.activate("gelu_new", y)
        y = net.linear(f"{name}.mlp.fc2", y, dims.hidden_size, by_inputs("mlp"), bias=True)
        return net.add(net.add(a, y), x)


class _PhiDecoder(Decoder):
    """Its head has a bias."""

    def logits(self, net):
        bias = net.vector("lm_head.bias", net.dims.vocab_size, "vocabulary")
        return net.add(bias, super().logits(net))


def _bitnet(config):
    layer = _BitNetLayer(RmsNorm(config), SelfAttention(shared_rope(config)), GatedMlp(config))
    return Decoder(config, [layer] * config.size("num_hidden_layers"))


def _phi(config):
    attention = SelfAttention(shared_rope(config, may_be_partial=True), qkv_bias=True)
    layer = _PhiLayer(lambda net, name, x: net.layer_norm(name, x, 1e-5), attention, None)
    return _PhiDecoder(config, [layer] * config.size("num_hidden_layers"))


_BITNET = decoder_family("BitNetForCausalLM", "bitnet", _bitnet)
_PHI_NAMING = dataclasses.replace(NAMING, renames=((r"\.final_layernorm\.", ".norm."),))
_PHI = decoder_family("PhiForCausalLM", "phi", _phi, _PHI_NAMING)
