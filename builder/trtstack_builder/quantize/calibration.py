"""What calibration leaves of a model, and how that changes its fused graph."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir
from safetensors import safe_open
from safetensors.numpy import save_file

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Floats, Parameter
from trtstack_builder.operations import Linear, Norm
from trtstack_builder.quantize.formats import NUMPY_TYPES, MatrixFormat
from trtstack_builder.quantize.kv_noise import AttentionInputs
from trtstack_builder.quantize.weight import FOUR_BIT_ELEMENTS, QuantizedWeight

# E4M3 ends at 448. Being a floating type, it loses nothing by leaving room for larger values than
# calibration saw.
_FP8_PEAK = 448 / 2
_KEY = "rounded"


@dataclass(frozen=True)
class Rounded:
    """A matrix that calibration has quantized. It waits in a file, as large as in the engine."""

    file: Path
    description: QuantizedWeight  # with no values or scales
    scale_dtype: str
    row_factors: Floats | None = None  # the channel scales of the product that reads its outputs

    @classmethod
    def save(cls, file: Path, weight: QuantizedWeight, scale_dtype: str) -> "Rounded":
        assert weight.scales is not None
        codes = np.ascontiguousarray(weight.values).view(np.uint8)
        if weight.element in FOUR_BIT_ELEMENTS:
            codes = np.asarray((codes[:, 0::2] & 0xF) | (codes[:, 1::2] << 4), np.uint8)
        if weight.element == "mxfp4":  # whose powers of two are exact in this
            scale_dtype = "bfloat16"
        scales = np.ascontiguousarray(weight.scales, NUMPY_TYPES[scale_dtype]).view(np.uint8)
        save_file({"codes": codes, "scales": scales}, file)
        return cls(file, dataclasses.replace(weight, values=np.empty(0), scales=None), scale_dtype)

    def read(self, rows: slice = slice(None)) -> QuantizedWeight:
        with safe_open(self.file, "numpy") as stored:
            codes, scales = stored.get_slice("codes")[rows], stored.get_slice("scales")[rows]
        element, scale_type = self.description.element, NUMPY_TYPES[self.scale_dtype]
        values = codes.view(MatrixFormat(element).value_type)
        if element in FOUR_BIT_ELEMENTS:  # int4's are signed, so its shifts extend the sign
            values = np.stack([values << 4 >> 4, values >> 4], axis=2).reshape(len(values), -1)
        scales = scales.view(scale_type).astype(np.float32)
        if self.row_factors is not None:
            scales = (scales * self.row_factors[rows, None]).astype(scale_type).astype(np.float32)
        return dataclasses.replace(self.description.with_rows(rows), values=values, scales=scales)


@dataclass(frozen=True)
class Calibration:
    """By the name of a fused matrix, or of an attention."""

    # [columns]: the matrix's inputs are multiplied by these, and its columns divided.
    channel_scales: dict[str, Floats] = field(default_factory=dict)
    rounded: dict[str, Rounded] = field(default_factory=dict)  # with its own channel scales in it
    kv_scales: dict[str, tuple[float, float]] = field(default_factory=dict)
    attention_inputs: dict[str, AttentionInputs] = field(default_factory=dict)
    raised: Mapping[str, str] = field(default_factory=dict)  # the --qformats that it found there


def fp8_scale(peak: float) -> float:
    return peak / _FP8_PEAK or 1.0


def apply_to_weights(graph: ir.Graph, calibration: Calibration, raised: Mapping[str, str]) -> None:
    """A matrix that is `raised` to another format than calibration gave it is simply rounded."""
    dropped = {name for name in raised if raised[name] != calibration.raised.get(name)}
    for name in calibration.rounded.keys() - dropped:
        graph.initializers[name].meta[_KEY] = calibration.rounded[name]
    for node in Linear.all_in(graph):
        name = str(node.weight.name)
        if name in calibration.channel_scales and name not in dropped:
            _fold_channel_scales(node, calibration.channel_scales[name])


def rounded_of(weight: ir.Value) -> Rounded | None:
    rounded: Rounded | None = weight.meta.get(_KEY)
    return rounded


def takes_channel_scales(linear: Linear) -> bool:
    """Whether the operation that makes its input can scale that, at no cost at run time."""
    return bool(_sources_of_input(linear))


def _fold_channel_scales(linear: Linear, scales: Floats) -> None:
    of_gate_and_up = np.stack([np.ones_like(scales), scales], axis=1).ravel()  # they alternate
    for value in _sources_of_input(linear):
        is_of_norm = g.parameter_of(value).rows == len(scales)
        _multiply(value, rows=scales if is_of_norm else of_gate_and_up)
        if (rounded := rounded_of(value)) is not None:
            value.meta[_KEY] = dataclasses.replace(rounded, row_factors=of_gate_and_up)
    _multiply(linear.weight, columns=np.reciprocal(scales))


def _sources_of_input(linear: Linear) -> list[ir.Value]:
    """The parameters of the norm or the gated product that feeds this Linear alone."""
    if (norm := Norm.private_producer(linear.x)) and linear.x is norm.output and not norm.head_size:
        return list(filter(g.is_parameter, [norm.scale, norm.bias]))
    if (mlp := Linear.private_producer(linear.x)) and mlp.gated:
        return list(filter(g.is_parameter, [mlp.weight, mlp.bias]))
    return []


def _multiply(value: ir.Value, rows: Floats | None = None, columns: Floats | None = None) -> None:
    old = g.parameter_of(value)

    def read_rows(start: int, stop: int) -> Floats:
        chunk = old.read_rows(start, stop)
        if rows is not None:
            chunk = (chunk.T * rows[start:stop]).T
        return chunk if columns is None else chunk * columns

    value.const_value = new = Parameter(str(old.name), old.dims, read_rows)
    new.origin = lambda: (origin := old.origin()) and origin.times(rows, columns)
