"""Reads an adapter from TensorRT-LLM's two tensors, as its hf_lora_convert.py writes them.

A row of the config is a module, a layer, a rank and perhaps is_dora. That row of the weights is A,
then B with the scale in it, then DoRA's magnitudes already divided by the lengths, then padding.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack.compat.engine_options import LORA_MODULES
from trtstack_machine.peft import AdapterError, Base, Change, Floats

_QKV = tuple(f"self_attn.{part}_proj" for part in "qkv")
_FUSED_GATE = "mlp.gate_up_proj"  # whose halves the converter swaps
# A module is the first of these that the layer has. Several matrices share its A.
_MATRICES: dict[str, list[tuple[str, ...]]] = {
    "attn_qkv": [("self_attn.qkv_proj",), ("attn.c_attn",), _QKV],
    **{f"attn_{part}": [(name,)] for part, name in zip("qkv", _QKV, strict=True)},
    "attn_dense": [("self_attn.o_proj",), ("self_attn.out_proj",), ("attn.c_proj",)],
    "mlp_h_to_4h": [("mlp.gate_proj",), (_FUSED_GATE,), ("mlp.c_fc",), ("mlp.up_proj",)],
    "mlp_4h_to_h": [("mlp.down_proj",), ("mlp.c_proj",)],
    "mlp_gate": [("mlp.up_proj",)],
    "moe_h_to_4h": [("mlp.experts.{}.gate_proj",)],
    "moe_4h_to_h": [("mlp.experts.{}.down_proj",)],
    "moe_gate": [("mlp.experts.{}.up_proj",)],
    "moe_router": [("mlp.gate",)],
    "mlp_router": [("mlp.shared_expert_gate",)],
}


def changes_of(weights: Any, config: Any, base: Base) -> dict[str, Change]:
    rows, settings = _matrix(weights, "weights"), _matrix(config, "config")
    if settings.dtype.kind not in "iu" or settings.shape not in [(len(rows), 3), (len(rows), 4)]:
        raise AdapterError(
            f"its config must be integers of [{len(rows)}, 3 or 4], not {settings.dtype} of "
            f"{list(settings.shape)}"
        )
    layers = {int(m[1]): m[0] for name in base.shapes if (m := re.match(r".*?\.(\d+)\.", name))}
    changes: dict[str, Change] = {}
    for row, (module, layer, rank, *is_dora) in zip(rows, settings.tolist(), strict=True):
        kind = LORA_MODULES[module] if 0 <= module < len(LORA_MODULES) else str(module)
        if kind not in _MATRICES:
            raise AdapterError(f"the module {kind} is not supported")
        if not (groups := _find(_MATRICES[kind], layers.get(layer, ""), base.shapes)):
            raise AdapterError(f"it is for another base: the model has no {kind} in layer {layer}")
        own = _split(row, f"{kind} of layer {layer}", rank, any(is_dora), groups, base.shapes)
        if twice := own.keys() & changes:
            raise AdapterError(f"it changes {min(twice)} twice")
        changes |= own
    return changes


def _matrix(tensor: Any, name: str) -> NDArray[Any]:
    """Of NumPy or PyTorch, with or without an axis for the batch."""
    if hasattr(tensor, "detach"):
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu()
    array = np.asarray(tensor)
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2 or not array.size:
        raise AdapterError(f"its {name} must be a matrix, not of the shape {list(array.shape)}")
    return array


def _find(
    choices: list[tuple[str, ...]], layer: str, shapes: Mapping[str, Sequence[int]]
) -> list[list[str]]:
    """The matrices of each expert, or else one such group."""
    for choice in choices:
        experts = range(len(shapes) if "{}" in choice[0] else 1)
        groups = ([f"{layer}{name.format(e)}.weight" for name in choice] for e in experts)
        if found := list(itertools.takewhile(lambda group: shapes.keys() >= set(group), groups)):
            return found
    return []


def _split(
    row: NDArray[Any],
    module: str,
    rank: int,
    is_dora: bool,
    groups: list[list[str]],
    shapes: Mapping[str, Sequence[int]],
) -> dict[str, Change]:
    *starts, outputs = itertools.accumulate((shapes[name][0] for name in groups[0]), initial=0)
    inputs, count = shapes[groups[0][0]][1], len(groups)
    sizes = [count * size for size in (rank * inputs, outputs * rank, outputs * is_dora)]
    if rank < 1 or sum(sizes) > len(row) or row[sum(sizes) :].any():
        raise AdapterError(
            f"it is for another base: at rank {rank}, {module} takes {sum(sizes)} weights, which "
            "is not what its row holds"
        )
    values: Floats = row[: sum(sizes)].astype(np.float32)
    if not np.isfinite(values).all():
        raise AdapterError(f"{module} holds NaN or infinite values")
    a, b, gains = np.split(values, np.cumsum(sizes[:2]))
    changes = {}
    for index, group in enumerate(groups):
        for name, start in zip(group, starts, strict=True):
            rows = index * outputs + start + np.arange(shapes[name][0])
            rows = np.roll(rows, outputs // 2) if _FUSED_GATE in name else rows
            changes[name] = Change(
                a.reshape(count, rank, inputs)[index],
                b.reshape(-1, rank)[rows],
                gains=gains[rows] if is_dora else None,
            )
    return changes
