"""Scales for a matrix's input channels, which move the loudness of inputs into the weights."""

import dataclasses
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from trtstack_builder.graph.parameter import Floats, Parameter
from trtstack_builder.quantize.formats import MatrixFormat
from trtstack_builder.quantize.rounding import divide, round_rows
from trtstack_builder.quantize.weight import QuantizedWeight

_EXPONENTS = np.linspace(0, 1, 9)
_SEARCHED_ROWS = 256  # the search picks just one number, so a sample of the rows is enough
_CHUNK_ROWS = 256
_QUIETEST = 1e-8
_LEAST_COST = 1e-3  # of the mean, so that no column goes unheeded


@dataclass(frozen=True)
class Loudness:
    """Of each of a matrix's inputs during calibration: [columns]."""

    mean: Floats  # of its magnitude
    mean_square: Floats
    peak: Floats


def smoothquant_scales(matrix: Parameter, inputs: Loudness) -> Floats:
    """Gives each input and its column the same peak (Xiao et al., 2022)."""
    peaks = np.max([np.abs(chunk).max(axis=0) for chunk in matrix.chunks(_CHUNK_ROWS)], axis=0)
    return _bounded(0.5 * (_log(peaks) - _log(inputs.peak)))


def awq_scales(matrix: Parameter, inputs: Loudness, fmt: MatrixFormat, threads: Executor) -> Floats:
    """Magnifies the columns of loud inputs, as far as lowers the error (Lin et al., 2023)."""
    # In pairs, since gate and up alternate.
    starts = range(0, matrix.rows - 1, max(2, 2 * matrix.rows // _SEARCHED_ROWS))
    rows = np.concatenate([matrix.read_rows(start, start + 2) for start in starts])
    groups = np.abs(rows).reshape(len(rows), -1, fmt.group_size or matrix.columns)
    heights = divide(groups, groups.max(axis=2, keepdims=True)).mean(axis=0).ravel()
    fmt = dataclasses.replace(fmt, scale_dtype="float32")
    outputs = np.square(rows) @ inputs.mean_square

    def error(scales: Floats) -> float:
        """Of the outputs, each relative to its size, if the inputs were independent."""
        costs = inputs.mean_square * np.square(scales)
        relative = np.asarray(costs / (costs.mean() or 1) + _LEAST_COST, np.float32)
        codes = round_rows(rows / scales, fmt, relative)
        errors = QuantizedWeight(fmt.element, *codes).dequantize() * scales - rows
        return float(divide(np.square(errors) @ inputs.mean_square, outputs).sum())

    candidates = [_bounded((1 - a) * _log(heights) - a * _log(inputs.mean)) for a in _EXPONENTS]
    return candidates[int(np.argmin(list(threads.map(error, candidates))))]


def _log(values: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(values, _QUIETEST)), np.float32)


def _bounded(logs: Floats) -> Floats:
    """Centred on 1 and bounded, which keeps scaled activations within a 16-bit type's range."""
    return np.asarray(np.exp(logs - np.median(logs)).clip(1 / 64, 8), np.float32)
