"""Tiny models whose first layer has keys or values that a plain 8-bit cache gets wrong."""

import shutil

import numpy as np

from support.checkpoints import edit_tensors

BOTH = ("fp8", "int8")


def key_bias(norm):
    def change(layer):
        layer["k_proj.bias"] *= norm / np.linalg.norm(layer["k_proj.bias"])

    return change


def cancelled_value_bias(layer):
    added = np.full((2, 64), 50, np.float32)
    layer["v_proj.bias"] += added.ravel()
    layer["o_proj.bias"] -= layer["o_proj.weight"] @ added.repeat(2, axis=0).ravel()


def loud_key_norm(layer):
    layer["k_norm.weight"] *= 12


def key_outlier(layer):
    """One pair of channels, undone in the queries: the model is the same."""
    for part, factor in (("k", 100), ("q", 1 / 100)):
        for kind in ("weight", "bias"):
            layer[f"{part}_proj.{kind}"][5::32] *= factor


def value_outlier(layer):
    for kind in ("weight", "bias"):
        layer[f"v_proj.{kind}"][5::64] *= 100
    layer["o_proj.weight"][:, 5::64] /= 100


def rescaled(part, reader, factor):
    def change(layer):
        for name, tensor in layer.items():
            tensor *= {part: factor, reader: 1 / factor}.get(name[0], 1)

    return change


# The family, the change to an attention's tensors, and the caches that cannot hold the result.
FAULTS = {
    "key bias": ("qwen2", key_bias(600), BOTH),
    "lesser key bias": ("qwen2", key_bias(100), BOTH),
    "value bias": ("llama", cancelled_value_bias, BOTH),
    "key norm": ("qwen3", loud_key_norm, BOTH),
    "key outlier": ("qwen2", key_outlier, ("int8",)),
    "value outlier": ("qwen2", value_outlier, ("int8",)),
    "huge keys": ("qwen2", rescaled("k", "q", 1000), ()),
    "tiny values": ("qwen2", rescaled("v", "o", 1e-3), ()),
}


def with_fault(name, tiny_checkpoint, folder):
    family, change, _ = FAULTS[name]
    settings = {"attention_bias": True} if family == "llama" else {}
    checkpoint = shutil.copytree(tiny_checkpoint(family, **settings), folder / "faulty")
    prefix = "model.layers.0.self_attn."
    edit_tensors(
        checkpoint,
        lambda tensors: change(
            {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
        ),
    )
    return checkpoint
