"""Lowers the fused graph to ONNX that TensorRT parses."""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.graph.splits import VOCABULARY
from trtstack_builder.targets.plan import logits_width_of, padded
from trtstack_builder.targets.tensorrt import experts, products
from trtstack_builder.targets.tensorrt.interface import ROPE_ROWS, Interface, step_inputs, updated
from trtstack_builder.targets.tensorrt.onnx_graph import OnnxGraph


def write_onnx(
    graph: ir.Graph, weights: dict[str, Json], interface: Interface, path: Path, data_name: str
) -> int:
    """`weights` are already in the file `data_name`, beside `path`. Returns the logits' width."""
    out = OnnxGraph(interface.precision.values, data_name)
    for name, shape in interface.inputs().items():
        out.add_input(name, "int32", shape)
    logits_width = logits_width_of(graph, weights)
    lowering = _Lowering(out, weights, interface, logits_width)
    for node in ops.operations_in(graph):
        lowering.lower(node)
    out.add_output(str(graph.outputs[0].name), "float32", [g.OUTPUTS, logits_width])
    for cache, shape in interface.caches().items():
        out.add_output(updated(cache), "int32", shape)
    out.save(path)
    return logits_width


class _Lowering:
    def __init__(
        self, out: OnnxGraph, weights: dict[str, Json], interface: Interface, logits_width: int
    ) -> None:
        self._out = out
        self._logits_width = logits_width
        self._weights = weights
        self._interface = interface
        self._names: dict[ir.Value, str] = {}
        self._rope_tables: dict[tuple[ir.Value, float], str] = {}  # by frequencies and magnitude

    def lower(self, node: ops.Operation) -> None:
        self._out.scope = str(node.name)
        match node:
            case ops.Embedding():
                results = [self._embedding(node)]
            case ops.Norm():
                results = self._norm(node)
            case ops.Linear():
                results = [self._linear(node)]
            case ops.Attention():
                results = [self._attention(node)]
            case ops.Experts():
                results = [self._experts(node)]
            case ops.Elementwise():
                results = [self._elementwise(node)]
            case ops.Columns():
                results = [self._columns(node)]
            case ops.AllReduce():
                results = [self._all_reduce(node)]
            case ops.SelectRows():
                results = [self._out.op("Gather", self._names[node.x], g.OUTPUT_ROWS, axis=0)]
            case _:
                raise NotImplementedError(f"{node.op_type} ({node.name}) has no TensorRT layers")
        self._names.update(zip(node.outputs, results, strict=False))

    def _weight(self, matrix: ir.Value) -> tuple[str, Json]:
        return str(matrix.name), self._weights[str(matrix.name)]

    def _row(self, vector: ir.Value, dtype: str) -> str:
        """As [1, width], which has the rank of what it is applied to."""
        return self._out.constant(padded(vector, self._logits_width)[None], dtype)

    def _embedding(self, node: ops.Embedding) -> str:
        out = self._out
        if node.first_token is not None:
            x = self._look_up_own_tokens(*self._weight(node.table), node.first_token)
        else:
            x = products.look_up(out, *self._weight(node.table), g.INPUT_IDS)
        if node.scale not in (None, 1):
            scaled = out.op("Mul", out.cast(x, "float32"), out.constant([[node.scale]], "float32"))
            x = out.cast(scaled, out.dtype)
        if node.position_table is None:
            return x
        return out.op(
            "Add", x, products.look_up(out, *self._weight(node.position_table), g.POSITIONS)
        )

    def _look_up_own_tokens(self, name: str, table: Json, first_token: int) -> str:
        """A token of another rank reads the nearest row, which is then multiplied by zero."""
        out = self._out
        rows = out.op("Sub", g.INPUT_IDS, out.constant([first_token], "int32"))
        nearest = out.op("Max", rows, out.constant([0], "int32"))
        nearest = out.op("Min", nearest, out.constant([table["rows"] - 1], "int32"))
        is_own = out.cast(out.op("Equal", rows, nearest), out.dtype)
        found = products.look_up(out, name, table, nearest)
        return out.op("Mul", found, out.op("Unsqueeze", is_own, out.indices(1)))

    def _norm(self, node: ops.Norm) -> list[str]:
        """In float32, and in the plain operations that TensorRT fuses into one kernel."""
        out = self._out
        total = self._names[node.x]
        if node.residual is not None:
            total = out.op("Add", total, self._names[node.residual])
        x = out.cast(total, "float32")
        if node.head_size:
            x = out.op("Reshape", x, out.indices(-1, node.head_size))
        if node.kind == "layer":
            x = out.op("Sub", x, self._row_means(x))
        epsilon = out.constant([[node.epsilon]], "float32")
        deviation = out.op("Sqrt", out.op("Add", self._row_means(out.op("Mul", x, x)), epsilon))
        y = out.op("Mul", out.op("Div", x, deviation), self._row(node.scale, "float32"))
        if node.bias is not None:
            y = out.op("Add", y, self._row(node.bias, "float32"))
        if node.head_size:
            y = out.op("Reshape", y, out.indices(-1, g.width_of(node.x)))
        return [out.cast(y, out.dtype), total]

    def _row_means(self, x: str) -> str:
        return self._out.op("ReduceMean", x, self._out.indices(1), keepdims=1)

    def _linear(self, node: ops.Linear) -> str:
        out, (name, weight) = self._out, self._weight(node.weight)
        if node.is_head:
            return self._logits(node)
        if node.is_router:
            return products.multiply_in_float32(out, name, weight, self._names[node.x])
        y = products.multiply(out, name, weight, self._names[node.x])
        if node.bias is not None:
            y = out.op("Add", y, self._row(node.bias, out.dtype))
        if not node.gated:
            return self._activate(node.activation, y, out.dtype)
        gate, up = (
            out.op("Slice", y, *map(out.indices, (first, weight["rows"], 1, 2))) for first in (0, 1)
        )
        return out.op("Mul", self._activate(node.activation, gate, out.dtype), up)

    def _logits(self, node: ops.Linear) -> str:
        out, name, cap = self._out, node.output.name, node.soft_cap
        product = str(name if cap is None else f"uncapped_{name}")
        y = products.multiply(out, *self._weight(node.weight), self._names[node.x], logits=product)
        return y if cap is None else self._capped(y, cap, name)

    def _capped(self, x: str, cap: float, name: str | None = None) -> str:
        out, limit = self._out, self._out.constant([[cap]], "float32")
        return out.op("Mul", out.op("Tanh", out.op("Div", x, limit)), limit, output=name)

    def _elementwise(self, node: ops.Elementwise) -> str:
        """In float32, and rounded once."""
        out = self._out
        y = out.cast(self._names[node.x], "float32")
        if node.frequencies is not None:
            y = self._rotated(node, y, node.frequencies)
        if node.position_beta is not None:
            y = out.op("Mul", y, self._position_term(node, 1.0))
        if node.scale is not None:
            y = out.op("Mul", y, out.constant([[node.scale]], "float32"))
        operands = node.gains, node.factor, node.addend, node.bias
        for op, other in zip(("Mul", "Mul", "Add", "Add"), operands, strict=True):
            if g.is_parameter(other):
                y = out.op(op, y, self._row(other, "float32"))
            elif other is not None:
                y = out.op(op, y, out.cast(self._names[other], "float32"))
        y = self._activate(node.activation or "identity", y, "float32")
        y = y if node.soft_cap is None else self._capped(y, node.soft_cap)
        dtype = "float32" if node.flow().writes == VOCABULARY else out.dtype
        return out.cast(y, dtype, node.output.name if node.output.is_graph_output() else None)

    def _rotated(self, node: ops.Elementwise, x: str, frequencies: ir.Value) -> str:
        out, table = self._out, self._rope_table(node, frequencies)
        pairs, partners, signs = node.rotation()

        def picked(source: str, columns: ArrayLike, weights: ArrayLike) -> str:
            gathered = out.op("Gather", source, out.constant(columns, "int32"), axis=1)
            return out.op("Mul", gathered, out.constant(np.atleast_2d(weights), "float32"))

        unturned = out.constant([signs == 0], "float32")
        cosines = out.op("Add", picked(table, pairs, signs != 0), unturned)
        sines = picked(table, pairs + g.width_of(frequencies), signs != 0)
        turned = out.op("Mul", picked(x, partners, signs), sines)
        return out.op("Add", out.op("Mul", x, cosines), turned)

    def _position_term(self, node: ops.Attention | ops.Elementwise, columns: ArrayLike) -> str:
        """1 + beta * ln(1 + position // period), but 1 where `columns` is 0."""
        out, one = self._out, self._out.constant([[1]], "float32")
        steps = out.op("Div", g.POSITIONS, out.constant([node.position_period], "int32"))
        steps = out.op("Unsqueeze", out.cast(steps, "float32"), out.indices(1))
        betas = out.constant(np.atleast_2d(columns) * node.position_beta, "float32")
        return out.op("Add", out.op("Mul", out.op("Log", out.op("Add", steps, one)), betas), one)

    def _columns(self, node: ops.Columns) -> str:
        out, parts = self._out, []
        for x, first, width, _ in node.pieces:
            bounds = map(out.indices, (first, first + width, 1, 1))
            parts.append(out.op("Slice", self._names[x], *bounds))
        y = functools.reduce(lambda a, b: out.op("Concat", a, b, axis=1), parts)
        if not node.has_gaps:
            return y
        covered = np.zeros(g.width_of(node.output), np.int32)
        for piece in node.pieces:
            covered[piece.place : piece.place + piece.width] = 1
        nearest = out.constant(np.maximum(covered.cumsum() - 1, 0), "int32")
        y = out.op("Gather", y, nearest, axis=1)
        return out.op("Mul", y, out.constant([covered], out.dtype))

    def _activate(self, kind: str, x: str, dtype: str) -> str:
        out = self._out
        if kind == "identity":
            return x
        if kind == "relu":
            return out.op("Relu", x)
        if kind == "silu":
            return out.op("Mul", x, out.op("Sigmoid", x))
        approximate = {"gelu": "none", "gelu_tanh": "tanh"}[kind]
        # Its cube would overflow float16.
        return out.cast(out.op("Gelu", out.cast(x, "float32"), approximate=approximate), dtype)

    def _experts(self, node: ops.Experts) -> str:
        max_rows = self._interface.limits["max_num_tokens"]
        return experts.lower(self._out, node, self._weights, self._names, max_rows)

    def _all_reduce(self, node: ops.AllReduce) -> str:
        return self._out.plugin(
            "AllReduce",
            self._names[node.x],
            bfloat16=int(self._out.dtype == "bfloat16"),
            width=g.width_of(node.output),
        )

    def _attention(self, node: ops.Attention) -> str:
        interface, limits, frequencies = self._interface, self._interface.limits, node.frequencies
        group, layer = interface.kv_slots[node]
        cache = interface.cache(group, layer)
        heads = {name: getattr(node, name) for name in ("num_heads", "num_kv_heads", "head_size")}
        heads["bfloat16"] = int(self._out.dtype == "bfloat16")
        qkv = self._names[node.qkv]
        if node.q_norm is not None and node.k_norm is not None:
            scales = self._vector(node.q_norm), self._vector(node.k_norm)
            qkv = self._out.plugin("QkNorm", qkv, *scales, **heads, epsilon=node.qk_epsilon)
        if node.position_beta is not None:
            is_query = np.arange(g.width_of(node.qkv)) < g.width_of(node.output)
            out, factors = self._out, self._position_term(node, is_query)
            qkv = out.cast(out.op("Mul", out.cast(qkv, "float32"), factors), out.dtype)
        return self._out.plugin(
            "PagedAttention",
            qkv,
            cache,
            *step_inputs(group),
            *([] if frequencies is None else [self._rope_table(node, frequencies)]),
            outputs=[None, updated(cache)],
            **heads,
            fp8_cache=int(interface.kv_groups[group]["dtype"] == "float8_e4m3"),
            tokens_per_block=limits["tokens_per_block"],
            window=interface.kv_groups[group].get("window") or 0,
            max_sequences=limits["max_batch_size"],
            max_tokens=limits["max_num_tokens"],
            max_seq_len=limits["max_seq_len"],
            rope_pairs=0 if frequencies is None else g.width_of(frequencies),
            scale=node.scale,
            k_scale=node.k_scale or 1.0,
            v_scale=node.v_scale or 1.0,
            soft_cap=float(node.soft_cap or 0),
        )

    def _vector(self, parameter: ir.Value) -> str:
        return self._out.constant(g.parameter_of(parameter).numpy(), "float32")

    def _rope_table(self, node: ops.Attention | ops.Elementwise, usual: ir.Value) -> str:
        out, magnitude = self._out, float(node.rope_magnitude)

        def table_of(frequencies: ir.Value) -> str:
            vector, pairs = self._vector(frequencies), g.width_of(frequencies)
            return out.plugin("RopeTable", g.POSITIONS, vector, pairs=pairs, magnitude=magnitude)

        if (key := (usual, magnitude)) not in self._rope_tables:
            table = table_of(usual)
            if (long := node.long_frequencies) is not None:
                both = out.op("Concat", table, table_of(long), axis=0)
                table = out.op("Gather", both, ROPE_ROWS, axis=0)
            self._rope_tables[key] = table
        return self._rope_tables[key]
