"""The bytes that parts of a plan take, for the builder and for what reads its engines."""

import math
from typing import Any

ELEMENT_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
}
WEIGHT_EXTRAS = ("zero_points", "permutation", "pre_quant_scale")
_SMALLEST_BLOCK = 16  # tokens


def kv_layer_bytes(group: dict[str, Any]) -> int:
    """A token's keys and values in one of a KV group's layers."""
    if (
        group.get("kind") == "latent"
    ):  # a row has a place in every run of tokens that divides a block
        run = math.gcd(group.get("period", 1), _SMALLEST_BLOCK, group["head_size"])
        return int(group["head_size"] * ELEMENT_BYTES[group["dtype"]] // run)
    # Beside each head's key, and its value.
    scale_bytes = 2 if group["dtype"] in ("int8", "int16") else 0
    head_bytes = group["head_size"] * ELEMENT_BYTES[group["dtype"]] + scale_bytes
    return int(2 * group["num_kv_heads"] * head_bytes)


def kv_bytes_per_token(plan: dict[str, Any]) -> int:
    return sum(group["num_layers"] * kv_layer_bytes(group) for group in plan["kv_groups"])


def weight_bytes(weight: dict[str, Any]) -> int:
    return sum(
        weight[a]["size"] for a in ("data", "scales", "row_scales", *WEIGHT_EXTRAS) if a in weight
    )
