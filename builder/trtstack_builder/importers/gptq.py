"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.errors import Notify
from trtstack_builder.importers import coverage, packed
from trtstack_builder.importers.scheme import Reader, Scheme, read_group_size
from trtstack_builder.importers.stored_layer import StoredLayer
from trtstack_builder.quantize.weight import QuantizedWeight

_FORMATS = ("gptq_v2", "gptq")  # by what each subtracts from a zero point
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_LAYERS_SAMPLED = 5


def read_scheme(config: Config) -> Scheme:
    config.refuse_unless(pack_dtype="int32", is_marlin_format=False, adapter=None)
    field = "format" if config.get("checkpoint_format") is None else "checkpoint_format"
    group_size = read_group_size(config)
    # One group a row, or groups that were fixed beforehand, leave the columns where they were.
    has_static_groups = config.get("static_groups") or config.section("meta").get("static_groups")
    layout = _Layout(
        packed.read_bits(config, "bits"),
        group_size,
        zero_offset=_FORMATS.index(config.lowered(field).choice(field, _FORMATS, "gptq")),
        is_symmetric=config.flag("sym", True),
        is_permuted=bool(group_size and config.flag("desc_act", False) and not has_static_groups),
        varies=coverage.has_overrides(config),
    )
    return Scheme(
        "gptq",
        f"int{layout.bits}",
        ("qweight", "qzeros", "scales", "g_idx"),
        layout.read,
        coverage.of_gptq_or_awq(config),
        group_size=group_size,
        input_transform="act-order" if layout.is_permuted else None,
        reader_for=layout.reader_for,
        has_zero_points=not layout.is_symmetric,
    )


@dataclass(frozen=True)
class _Layout:
    bits: packed.Bits
    group_size: int | None
    zero_offset: int
    is_symmetric: bool
    is_permuted: bool
    varies: bool  # some layers have bits or groups of their own, which their shapes tell

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        weight = self._unpack(layer)
        if self.is_symmetric:
            packed.check_symmetric(weight, layer, "qzeros")
        return packed.in_group_order(weight, layer, "g_idx", self.is_permuted)

    def reader_for(self, layers: Sequence[StoredLayer], notify: Notify) -> Reader:
        """Checkpoints have been saved in one format under the other's name."""
        other = 1 - self.zero_offset
        sample = layers[:: -(-len(layers) // _LAYERS_SAMPLED)]
        if any(_zero_error(self._unpack(layer)) != self.zero_offset - other for layer in sample):
            return self.read
        notify(
            f"the checkpoint is labelled {_FORMATS[self.zero_offset]}, but its zero points are "
            f"those of {_FORMATS[other]}: reading it as that"
        )
        return replace(self, zero_offset=other).read

    def _unpack(self, layer: StoredLayer) -> QuantizedWeight:
        rows, columns, bits = layer.rows, layer.columns, self.bits
        if self.varies:
            bits = 8 if layer.length("qweight") == packed.words_for(columns, 8) else 4
        groups = layer.groups(layer.group_size_of("scales") if self.varies else self.group_size)
        words = layer.array("qweight", ["I32"], (packed.words_for(columns, bits), rows))
        zeros = layer.array("qzeros", ["I32"], (groups, packed.words_for(rows, bits)))
        zeros = zeros.view(np.uint32) + np.uint32(self.zero_offset * _ONE_IN_EACH_CODE[bits])
        return packed.weight_of(
            packed.unpack(words.T, bits)[:, :columns],
            layer.floats("scales", (groups, rows)).T,
            packed.unpack(zeros, bits)[:, :rows].T,
            bits,
        )


def _zero_error(weight: QuantizedWeight) -> int:
    """By how many codes the zero points are too high."""
    if (zero := packed.common_zero_point(weight)) is not None:
        return zero
    # A matrix's mean is a small part of one step. With 8 bits it can reach one, but not in every
    # matrix of a sample, and all the same way.
    assert weight.zero_points is not None
    return round(float(weight.zero_points.mean() - weight.values.mean()))
