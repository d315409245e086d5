"""Calibrates a block of the model and rounds its matrices, before it goes on to the next block.

Each block is given what the unquantized model would give it.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtstack.quality.corpus.windows import Window, distinct_tokens
from trtstack.quality.kv_meter import KvMeter
from trtstack.quality.layerwise import Activations, Block, blocks_of
from trtstack.quality.processor import Processor
from trtstack_builder import BuildError
from trtstack_builder import graph as g
from trtstack_builder.errors import Progress
from trtstack_builder.graph.parameter import Floats
from trtstack_builder.operations import Attention, Linear, Operation
from trtstack_builder.operations.arithmetic import Arithmetic, Array
from trtstack_builder.passes.formats import format_of
from trtstack_builder.pipeline.prepare import PreparedBuild
from trtstack_builder.quantize.calibration import (
    Calibration,
    Rounded,
    fold_channel_scales,
    fp8_scale,
    takes_channel_scales,
)
from trtstack_builder.quantize.channel_scales import Loudness, awq_scales, smoothquant_scales
from trtstack_builder.quantize.compensation import Compensation
from trtstack_builder.quantize.matrix import quantize_calibrated, rounding_threads


def calibrate(
    prepared: PreparedBuild,
    windows: Sequence[Window],
    batch_size: int,
    processor: Processor,
    folder: Path,
    progress: Progress,
) -> Calibration:
    """Uses up `prepared`, whose weights it scales. The result refers to files put in `folder`."""
    *blocks, _ = blocks_of(prepared.graph)  # the head is not calibrated
    activations = Activations(prepared.graph, windows, batch_size, folder)
    with rounding_threads() as threads, processor.in_use():
        calibrator = _Calibrator(prepared, folder, threads, distinct_tokens(windows))
        for index, block in enumerate(blocks):
            progress(f"Calibrating on {processor.name}", index, len(blocks))
            meter = _Meter(processor)
            activations.advance(block, Arithmetic(processor, meter.observe))
            calibrator.calibrate(block, meter)
    return calibrator.result


def _rounded_matrices(node: Operation) -> list[ir.Value]:
    return [matrix for matrix in node.calibrated_matrices() if format_of(matrix).is_scaled]


class _Meter:
    """Sums up what one block's operations are given."""

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._peaks: dict[tuple[Operation, str], Floats] = {}  # [columns]
        self._magnitudes: dict[Operation, Floats] = {}  # [columns]
        self._moments: dict[Operation, Array] = {}  # the sum of x x^T
        self._tokens: dict[Operation, int] = {}
        self.attention = KvMeter(processor)

    def observe(self, node: Operation, what: str, x: Array) -> None:
        xp, get = self._processor.xp, self._processor.get
        if what != "input":
            self.attention.observe(what, x)
        x = x.reshape(-1, x.shape[-1])
        peak = get(xp.amax(xp.abs(x), axis=0))
        if not np.isfinite(np.square(peak) * len(x)).all():
            raise BuildError(f"the inputs of {node.name} overflow on the calibration text")
        self._peaks[node, what] = np.maximum(peak, self._peaks.get((node, what), peak))
        if not _rounded_matrices(node):
            return
        if node not in self._moments:
            self._moments[node] = self._processor.zeros(len(peak), len(peak))
        self._moments[node] += x.T @ x
        self._magnitudes[node] = self._magnitudes.get(node, 0) + get(xp.abs(x).sum(axis=0))
        self._tokens[node] = self._tokens.get(node, 0) + len(x)

    def peak(self, node: Operation, what: str) -> float:
        return float(self._peaks[node, what].max())

    def loudness(self, node: Operation) -> Loudness:
        sums = self._magnitudes[node], self._processor.get(self._moments[node].diagonal())
        mean, mean_square = np.divide(sums, self._tokens[node], dtype=np.float32)
        return Loudness(mean, mean_square, self._peaks[node, "input"])

    def take_moments(self, node: Operation) -> Floats:
        return self._processor.get(self._moments.pop(node))


@dataclass(frozen=True)
class _Calibrator:
    prepared: PreparedBuild
    folder: Path
    threads: Executor
    samples: int
    result: Calibration = field(default_factory=Calibration)

    def calibrate(self, block: Block, meter: _Meter) -> None:
        nodes = [node for node in block if _rounded_matrices(node)]
        for node in nodes:  # all before any rounding: a matrix's scales go into the one before it
            self._scale_channels(node, meter)
        for node in nodes:
            self._round(node, meter)
        for node in block:
            if not isinstance(node, Attention):
                continue
            self.result.attention_inputs[str(node.name)] = meter.attention.result()
            if self.prepared.options.kv_cache_dtype == "fp8":
                keys, values = (fp8_scale(meter.peak(node, what)) for what in ("keys", "values"))
                self.result.kv_scales[str(node.name)] = keys, values

    def _scale_channels(self, node: Operation, meter: _Meter) -> None:
        options = self.prepared.options
        if options.needs_calibration and isinstance(node, Linear) and takes_channel_scales(node):
            matrix, inputs = g.parameter_of(node.weight), meter.loudness(node)
            if options.qformat == "int4_awq":
                scales = awq_scales(matrix, inputs, format_of(node.weight), self.threads)
            else:
                scales = smoothquant_scales(matrix, inputs)
            fold_channel_scales(node, scales)
            self.result.channel_scales[str(node.weight.name)] = scales

    def _round(self, node: Operation, meter: _Meter) -> None:
        matrices, moments = _rounded_matrices(node), meter.take_moments(node)
        if (scales := self.result.channel_scales.get(str(matrices[0].name))) is not None:
            moments *= scales
            moments *= scales[:, None]
        compensation = Compensation(moments, self.samples)
        input_scale = fp8_scale(meter.peak(node, "input"))
        for matrix in matrices:
            name, fmt, dtype = str(matrix.name), format_of(matrix), self.prepared.precision.dtype
            weight = quantize_calibrated(
                g.parameter_of(matrix), fmt, dtype, self.threads, compensation, input_scale
            )
            self.result.rounded[name] = Rounded.save(self.folder / name, weight, fmt.scale_dtype)
