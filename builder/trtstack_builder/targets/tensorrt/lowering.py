"""Lowers the fused graph to ONNX that TensorRT parses."""

from pathlib import Path

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.passes.experts import is_router
from trtstack_builder.targets.engine_file import Json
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
    lowering = _Lowering(out, weights, interface)
    for node in graph:
        lowering.lower(node)
    logits_width: int = weights[str(g.operand(graph[-1], 1).name)]["rows"]  # it may be padded
    out.add_output(str(graph.outputs[0].name), "float32", [g.OUTPUTS, logits_width])
    for cache, shape in interface.caches().items():
        out.add_output(updated(cache), "int32", shape)
    out.save(path)
    return logits_width


class _Lowering:
    def __init__(self, out: OnnxGraph, weights: dict[str, Json], interface: Interface) -> None:
        self._out = out
        self._weights = weights
        self._interface = interface
        self._names: dict[ir.Value, str] = {}
        self._rope_tables: dict[tuple[ir.Value, float], str] = {}  # by frequencies and magnitude

    def lower(self, node: ir.Node) -> None:
        self._out.scope = str(node.name)
        match g.op_of(node):
            case "trtstack.Embedding":
                results = [self._embedding(node)]
            case "trtstack.Norm":
                results = self._norm(node)
            case "trtstack.Linear":
                results = [self._linear(node)]
            case "trtstack.Attention":
                results = [self._attention(node)]
            case "trtstack.Experts":
                results = [self._experts(node)]
            case "trtstack.AllReduce":
                results = [self._all_reduce(node)]
            case "trtstack.SelectRows":
                results = [self._out.op("Gather", self._input(node, 0), g.OUTPUT_ROWS, axis=0)]
            case other:
                raise NotImplementedError(f"no pass fused {other} ({node.name}) into an operation")
        self._names.update(zip(node.outputs, results, strict=False))

    def _input(self, node: ir.Node, index: int) -> str:
        return self._names[g.operand(node, index)]

    def _weight(self, node: ir.Node, index: int) -> tuple[str, Json]:
        name = str(g.operand(node, index).name)
        return name, self._weights[name]

    def _row(self, node: ir.Node, index: int, dtype: str) -> str:
        """A vector parameter as [1, width], which has the rank of what it is applied to."""
        return self._out.constant(g.parameter_of(g.operand(node, index)).numpy()[None], dtype)

    def _embedding(self, node: ir.Node) -> str:
        out, attributes = self._out, g.attributes_of(node)
        if "first_token" in attributes:
            x = self._look_up_own_tokens(*self._weight(node, 0), attributes["first_token"])
        else:
            x = products.look_up(out, *self._weight(node, 0), g.INPUT_IDS)
        if (scale := attributes.get("scale", 1)) != 1:
            scaled = out.op("Mul", out.cast(x, "float32"), out.constant([[scale]], "float32"))
            x = out.cast(scaled, out.dtype)
        if node.inputs[2] is None:
            return x
        return out.op("Add", x, products.look_up(out, *self._weight(node, 2), g.POSITIONS))

    def _look_up_own_tokens(self, name: str, table: Json, first_token: int) -> str:
        """A token of another rank reads the nearest row, which is then multiplied by zero."""
        out = self._out
        rows = out.op("Sub", g.INPUT_IDS, out.constant([first_token], "int32"))
        nearest = out.op("Max", rows, out.constant([0], "int32"))
        nearest = out.op("Min", nearest, out.constant([table["rows"] - 1], "int32"))
        is_own = out.cast(out.op("Equal", rows, nearest), out.dtype)
        found = products.look_up(out, name, table, nearest)
        return out.op("Mul", found, out.op("Unsqueeze", is_own, out.indices(1)))

    def _norm(self, node: ir.Node) -> list[str]:
        """In float32, and in the plain operations that TensorRT fuses into one kernel."""
        out, attributes = self._out, g.attributes_of(node)
        total = self._input(node, 0)
        if node.inputs[1] is not None:
            total = out.op("Add", total, self._input(node, 1))
        x = out.cast(total, "float32")
        if attributes["kind"] == "layer":
            x = out.op("Sub", x, self._row_means(x))
        epsilon = out.constant([[attributes["epsilon"]]], "float32")
        deviation = out.op("Sqrt", out.op("Add", self._row_means(out.op("Mul", x, x)), epsilon))
        y = out.op("Mul", out.op("Div", x, deviation), self._row(node, 2, "float32"))
        if node.inputs[3] is not None:
            y = out.op("Add", y, self._row(node, 3, "float32"))
        return [out.cast(y, out.dtype), total]

    def _row_means(self, x: str) -> str:
        return self._out.op("ReduceMean", x, self._out.indices(1), keepdims=1)

    def _linear(self, node: ir.Node) -> str:
        out, attributes, result = self._out, g.attributes_of(node), node.outputs[0]
        name, weight = self._weight(node, 1)
        if result.is_graph_output():
            return self._logits(node)
        if is_router(node):
            return products.multiply_in_float32(out, name, weight, self._input(node, 0))
        y = products.multiply(out, name, weight, self._input(node, 0))
        if node.inputs[2] is not None:
            y = out.op("Add", y, self._row(node, 2, out.dtype))
        if not attributes["gated"]:
            return self._activate(attributes["activation"], y)
        gate, up = (
            out.op("Slice", y, *map(out.indices, (first, weight["rows"], 1, 2))) for first in (0, 1)
        )
        return out.op("Mul", self._activate(attributes["activation"], gate), up)

    def _logits(self, node: ir.Node) -> str:
        out, name, cap = self._out, node.outputs[0].name, g.attributes_of(node).get("soft_cap")
        product = str(name if cap is None else f"uncapped_{name}")
        y = products.multiply(out, *self._weight(node, 1), self._input(node, 0), logits=product)
        if cap is None:
            return y
        limit = out.constant([[cap]], "float32")
        return out.op("Mul", out.op("Tanh", out.op("Div", y, limit)), limit, output=name)

    def _activate(self, kind: str, x: str) -> str:
        out = self._out
        if kind == "identity":
            return x
        if kind == "relu":
            return out.op("Relu", x)
        if kind == "silu":
            return out.op("Mul", x, out.op("Sigmoid", x))
        approximate = {"gelu": "none", "gelu_tanh": "tanh"}[kind]
        # Its cube would overflow float16.
        return out.cast(out.op("Gelu", out.cast(x, "float32"), approximate=approximate), out.dtype)

    def _experts(self, node: ir.Node) -> str:
        x, router_logits = self._input(node, 0), self._input(node, 1)
        max_rows = self._interface.limits["max_num_tokens"]
        return experts.lower(self._out, node, self._weights, x, router_logits, max_rows)

    def _all_reduce(self, node: ir.Node) -> str:
        return self._out.plugin(
            "AllReduce",
            self._input(node, 0),
            bfloat16=int(self._out.dtype == "bfloat16"),
            width=g.width_of(node.outputs[0]),
        )

    def _attention(self, node: ir.Node) -> str:
        attributes, interface = g.attributes_of(node), self._interface
        limits, frequencies = interface.limits, node.inputs[2]
        group, layer = interface.kv_slots[node]
        cache = interface.cache(group, layer)
        heads = {name: attributes[name] for name in ("num_heads", "num_kv_heads", "head_size")}
        heads["bfloat16"] = int(self._out.dtype == "bfloat16")
        qkv = self._input(node, 0)
        if node.inputs[3] is not None:
            scales = self._vector(g.operand(node, 3)), self._vector(g.operand(node, 4))
            qkv = self._out.plugin(
                "QkNorm", qkv, *scales, **heads, epsilon=attributes["qk_epsilon"]
            )
        return self._out.plugin(
            "PagedAttention",
            qkv,
            cache,
            *step_inputs(group),
            *([] if frequencies is None else [self._rope_table(node)]),
            outputs=[None, updated(cache)],
            **heads,
            fp8_cache=int(interface.kv_groups[group]["dtype"] == "float8_e4m3"),
            tokens_per_block=limits["tokens_per_block"],
            window=interface.kv_groups[group].get("window") or 0,
            max_sequences=limits["max_batch_size"],
            max_tokens=limits["max_num_tokens"],
            max_seq_len=limits["max_seq_len"],
            rope_pairs=0 if frequencies is None else g.width_of(frequencies),
            scale=attributes["scale"],
            k_scale=attributes.get("k_scale", 1.0),
            v_scale=attributes.get("v_scale", 1.0),
            soft_cap=float(attributes.get("soft_cap", 0)),
        )

    def _vector(self, parameter: ir.Value) -> str:
        return self._out.constant(g.parameter_of(parameter).numpy(), "float32")

    def _rope_table(self, attention: ir.Node) -> str:
        out, magnitude = self._out, float(g.attributes_of(attention)["rope_magnitude"])

        def table_of(frequencies: ir.Value) -> str:
            vector, pairs = self._vector(frequencies), g.width_of(frequencies)
            return out.plugin("RopeTable", g.POSITIONS, vector, pairs=pairs, magnitude=magnitude)

        usual, long = g.operand(attention, 2), attention.inputs[5]
        if (key := (usual, magnitude)) not in self._rope_tables:
            table = table_of(usual)
            if long is not None:
                both = out.op("Concat", table, table_of(long), axis=0)
                table = out.op("Gather", both, ROPE_ROWS, axis=0)
            self._rope_tables[key] = table
        return self._rope_tables[key]
