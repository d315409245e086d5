"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

from functools import partial

import numpy as np

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import coverage, int4
from trtstack_builder.importers.scheme import Scheme, read_group_size
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import QuantizedWeight

# What each format subtracts from a word of zero points.
_ZERO_OFFSETS = {"gptq": 0x11111111, "gptq_v2": 0}


def read_scheme(config: Config) -> Scheme:
    config.refuse_unless(bits=4, pack_dtype="int32", is_marlin_format=False)
    field = "format" if config.get("checkpoint_format") is None else "checkpoint_format"
    zero_offset = _ZERO_OFFSETS[config.choice(field, _ZERO_OFFSETS, "gptq")]
    group_size = read_group_size(config)
    # One group a row, or groups that were fixed beforehand, leave the columns where they were.
    has_static_groups = config.get("static_groups") or config.section("meta").get("static_groups")
    is_permuted = group_size and config.get("desc_act") and not has_static_groups
    return Scheme(
        "gptq",
        "int4",
        ("qweight", "qzeros", "scales", "g_idx"),
        partial(_read, group_size=group_size, zero_offset=zero_offset),
        coverage.of_gptq_or_awq(config),
        group_size=group_size,
        input_transform="act-order" if is_permuted else None,
    )


def _read(layer: StoredLayer, group_size: int | None, zero_offset: int) -> QuantizedWeight:
    rows, columns, groups = layer.rows, layer.columns, layer.groups(group_size)
    words = layer.array("qweight", ["I32"], (int4.words_for(columns), rows))
    zeros = layer.array("qzeros", ["I32"], (groups, int4.words_for(rows))).view(np.uint32)
    weight = int4.weight_of(
        int4.unpack(words.T)[:, :columns],
        layer.floats("scales", (groups, rows)).T,
        int4.unpack(zeros + np.uint32(zero_offset))[:, :rows].T,
    )
    return int4.in_group_order(weight, layer, "g_idx")
