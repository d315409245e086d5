"""Quantizes and packs a graph's matrices into the engine file, one at a time."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from trtstack_builder import graph as g
from trtstack_builder.errors import BuildError
from trtstack_builder.passes.formats import format_of
from trtstack_builder.quantize.calibration import inputs_of
from trtstack_builder.quantize.input_energy import estimate_column_costs
from trtstack_builder.quantize.matrix import quantize, quantize_calibrated, quantize_sample
from trtstack_builder.quantize.weight import QuantizedWeight
from trtstack_builder.targets.engine_file import ArrayFile, Json
from trtstack_builder.targets.target import Target

_MAX_THREADS = 8  # more would only queue for the interpreter lock


@dataclass(frozen=True)
class _Packed:
    """A weight of the plan, whose constants are still arrays."""

    fields: Json
    arrays: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class WeightWriter:
    target: Target
    dtype: str
    random: bool
    progress: Callable[[int, int], None]  # elements done, and in all

    def write(self, graph: ir.Graph, file: ArrayFile) -> dict[str, Json]:
        """Returns the plan's weights."""
        matrices = _matrices_in_order_of_use(graph)
        total, done = sum(g.parameter_of(matrix).size for matrix in matrices), 0
        self.progress(done, total)
        weights: dict[str, Json] = {}
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
        try:
            results = (self._pack_samples if self.random else self._pack_each)(matrices, threads)
            for matrix, packed in zip(matrices, results, strict=True):
                constants = {name: file.add(array) for name, array in packed.arrays.items()}
                weights[str(matrix.name)] = packed.fields | constants
                done += g.parameter_of(matrix).size
                self.progress(done, total)
        finally:
            threads.shutdown(cancel_futures=True)
        return weights

    def _pack_each(self, matrices: Sequence[ir.Value], threads: Executor) -> Iterator[_Packed]:
        for matrix in matrices:
            yield self._pack(matrix, self._quantize(matrix, threads))

    def _quantize(self, matrix: ir.Value, threads: Executor) -> QuantizedWeight:
        parameter, fmt = g.parameter_of(matrix), format_of(matrix)
        if parameter.prequantized is not None:
            return parameter.prequantized()
        if fmt.is_scaled and (inputs := inputs_of(matrix)) is not None:
            return quantize_calibrated(parameter, fmt, self.dtype, threads, inputs)
        costs = estimate_column_costs(matrix) if fmt.element == "int4" else None
        return quantize(parameter, fmt, self.dtype, threads, costs)

    def _pack_samples(self, matrices: Sequence[ir.Value], threads: Executor) -> Iterator[_Packed]:
        """Random matrices of one shape and format are packed once; each still gets its own copy."""

        def pack(matrix: ir.Value) -> _Packed:
            return self._pack(matrix, quantize_sample(g.parameter_of(matrix), format_of(matrix)))

        kinds = [(g.parameter_of(matrix).dims, format_of(matrix)) for matrix in matrices]
        examples = dict(zip(kinds, matrices, strict=True))
        packing = {kind: threads.submit(pack, matrix) for kind, matrix in examples.items()}
        return (packing[kind].result() for kind in kinds)

    def _pack(self, matrix: ir.Value, weight: QuantizedWeight) -> _Packed:
        try:
            if g.parameter_of(matrix).prequantized is not None:
                weight = self.target.adopt(weight, self.dtype)
            packed = self.target.pack(weight, self.dtype)
        except ValueError as error:
            raise BuildError(
                f"cannot pack {matrix.name} for the {self.target.name} target: {error}"
            ) from None
        fields = {
            "rows": weight.rows,
            "columns": weight.columns,
            "element": weight.element,
            "group_size": weight.group_size,
            "layout": packed.layout,
            "activations": weight.activations,
            "activation_scale": weight.activation_scale,
        }
        arrays = {
            "data": packed.data,
            "scales": packed.scales,
            "zero_points": packed.zero_points,
            "permutation": weight.permutation,
            "pre_quant_scale": weight.pre_quant_scale,
        }
        return _Packed(without_none(fields), without_none(arrays))


def without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _matrices_in_order_of_use(graph: ir.Graph) -> list[ir.Value]:
    """So that a step reads the file from front to back."""
    parameters = [value for node in graph for value in node.inputs if g.is_parameter(value)]
    return [value for value in dict.fromkeys(parameters) if len(g.parameter_of(value).dims) == 2]
