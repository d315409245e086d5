"""What the CUDA back end's own buffers take, for a machine that need not have that back end.

GpuDevice::survey() is the original. tests/cuda/test_sizing.py holds the two together.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

_STEP_INPUT_BYTES, _RESULT_BYTES = 8192, 524
_SEGMENT_TOKENS, _SEGMENT_BYTES = 1024, 32  # of the sampler
_FP8_BLOCK = 128


def bytes_per_output(plans: Sequence[Json]) -> int:
    vocabulary = plans[0]["vocab_size"]
    own = _STEP_INPUT_BYTES + _RESULT_BYTES + _SEGMENT_BYTES * -(-vocabulary // _SEGMENT_TOKENS)
    widest = max(p["values"][name]["width"] for p in plans for name in p["outputs"].values())
    return int(own + (4 * (len(plans) * widest + vocabulary) if len(plans) > 1 else 0))


def bytes_per_row(plan: Json, sm: int) -> int:
    """All layers share a workspace of each kind, so the widest decides."""
    needs = [_needs(op, plan, sm) for op in plan["operations"]]
    shared = sum(max(need.get(kind, 0) for need in needs) for kind in set().union(*needs))
    ropes = {
        json.dumps(rope, sort_keys=True): rope
        for op in plan["operations"]
        if op["op"] == "attention" and (rope := op.get("rope"))
    }
    tables = (
        (6 if "long_inverse_frequencies" in rope else 2) * rope["inverse_frequencies"]["size"]
        for rope in ropes.values()
    )
    return int(shared + 4 + sum(tables))


def _needs(op: Json, plan: Json, sm: int) -> dict[str, int]:
    if op["op"] == "experts":
        first = [plan["weights"][op["experts"][0][name]] for name in ("gate_up", "down")]
        hidden, inner = (weight["columns"] for weight in first)
        each = 2 * (hidden + inner)
        if all(_takes_block_fp8(weight, sm) for weight in first):
            each += 4 * inner + _block_fp8_bytes(max(hidden, inner))
        return {"experts": min(op["top_k"], len(op["experts"])) * each + 32 * op["top_k"]}
    if op["op"] != "linear":
        return {}
    weight, needs = plan["weights"][op["weight"]], {}
    if "permutation" in weight or "pre_quant_scale" in weight:
        needs["transformed"] = 2 * weight["columns"]
    if op.get("gated") or op.get("activation", "identity") != "identity":
        needs["product"] = 2 * weight["rows"]
    first_sm = {"float8_rows": 89, "float8_static": 89, "float4_blocks": 100}
    if _takes_block_fp8(weight, sm):
        needs["rounded"] = _block_fp8_bytes(weight["columns"])
    elif sm >= first_sm.get(weight["activations"], math.inf):
        needs["rounded"] = weight["columns"]
    return needs


def _takes_block_fp8(weight: Json, sm: int) -> bool:
    has_whole_blocks = weight["group_size"] in (_FP8_BLOCK, weight["columns"])
    return weight["activations"] == "float8_blocks" and sm == 90 and has_whole_blocks


def _block_fp8_bytes(columns: int) -> int:
    return columns + 16 * -(-columns // _FP8_BLOCK)
