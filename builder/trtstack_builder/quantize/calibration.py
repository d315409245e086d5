"""What calibration leaves of a model, and how that changes its fused graph."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.parameter import Floats, Parameter
from trtstack_builder.operations import Linear, Norm
from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.quantize.kv_noise import AttentionInputs
from trtstack_builder.quantize.weight import QuantizedWeight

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

    @classmethod
    def save(cls, file: Path, weight: QuantizedWeight, scale_dtype: str) -> "Rounded":
        assert weight.scales is not None
        codes = np.ascontiguousarray(weight.values).view(np.uint8)
        if weight.element == "int4":
            codes = np.asarray((codes[:, 0::2] & 0xF) | (codes[:, 1::2] << 4), np.uint8)
        scales = np.ascontiguousarray(weight.scales, NUMPY_TYPES[scale_dtype]).view(np.uint8)
        with file.open("wb") as stream:
            np.save(stream, codes)
            np.save(stream, scales)
        return cls(file, dataclasses.replace(weight, values=np.empty(0), scales=None), scale_dtype)

    def read(self) -> QuantizedWeight:
        with self.file.open("rb") as stream:
            codes, scales = np.load(stream).view(np.int8), np.load(stream)
        if self.description.element == "int4":
            values = np.stack([codes << 4 >> 4, codes >> 4], axis=2).reshape(len(codes), -1)
        else:
            values = codes.view(NUMPY_TYPES[self.description.element])
        scales = scales.view(NUMPY_TYPES[self.scale_dtype]).astype(np.float32)
        return dataclasses.replace(self.description, values=values, scales=scales)


@dataclass(frozen=True)
class Calibration:
    """By the name of a fused matrix, or of an attention."""

    # [columns]: the matrix's inputs are multiplied by these, and its columns divided.
    channel_scales: dict[str, Floats] = field(default_factory=dict)
    rounded: dict[str, Rounded] = field(default_factory=dict)  # with the channel scales in them
    kv_scales: dict[str, tuple[float, float]] = field(default_factory=dict)
    attention_inputs: dict[str, AttentionInputs] = field(default_factory=dict)


def fp8_scale(peak: float) -> float:
    return peak / _FP8_PEAK or 1.0


def apply_to_weights(graph: ir.Graph, calibration: Calibration, raised: Collection[str]) -> None:
    """The `raised` matrices get another format than the calibrated one, and are simply rounded."""
    kept = {name: rounded for name, rounded in calibration.rounded.items() if name not in raised}
    for node in Linear.all_in(graph):
        name = str(node.weight.name)
        # A product that was rounded with these scales in its rows needs them undone here.
        is_needed = name not in raised or any(v.name in kept for v in _sources_of_input(node))
        if is_needed and name in calibration.channel_scales:
            fold_channel_scales(node, calibration.channel_scales[name])
    for name, rounded in kept.items():
        graph.initializers[name].meta[_KEY] = rounded


def rounded_of(weight: ir.Value) -> Rounded | None:
    rounded: Rounded | None = weight.meta.get(_KEY)
    return rounded


def takes_channel_scales(linear: Linear) -> bool:
    """Whether the operation that makes its input can scale that, at no cost at run time."""
    return bool(_sources_of_input(linear))


def fold_channel_scales(linear: Linear, scales: Floats) -> None:
    of_gate_and_up = np.stack([np.ones_like(scales), scales], axis=1).ravel()  # they alternate
    for value in _sources_of_input(linear):
        is_of_norm = g.parameter_of(value).rows == len(scales)
        _multiply(value, rows=scales if is_of_norm else of_gate_and_up)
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

    value.const_value = Parameter(str(old.name), old.dims, read_rows)
