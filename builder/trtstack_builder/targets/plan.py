"""Lowers a fused graph to the flat plan that the cpu and cuda targets share."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.models.network import Dimensions
from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.targets.arena import Lifetime, plan_arena
from trtstack_builder.targets.engine_file import EngineFile, Json
from trtstack_builder.targets.target import Precision
from trtstack_builder.targets.weights import WeightWriter, without_none


def lower(
    graph: ir.Graph, dims: Dimensions, precision: Precision, writer: WeightWriter, file: EngineFile
) -> Json:
    """Writes the graph's parameters to `file`, and returns the plan."""
    lowering = _Operations(file)
    operations = [{"name": node.name} | without_none(lowering.lower(node)) for node in graph]
    weights = writer.write(graph, file)
    values, arena_bytes_per_row = _place_values(graph, precision.values)
    logits_width = weights[str(operations[-1]["weight"])]["rows"]  # the head may have been padded
    values[str(graph.outputs[0].name)] = {
        "rows": g.OUTPUTS,
        "dtype": "float32",
        "width": logits_width,
    }
    return {
        "target": writer.target.name,
        "vocab_size": dims.vocab_size,
        "arena_bytes_per_row": arena_bytes_per_row,
        "kv_groups": [kv_group_of(dims, precision)],
        "values": values,
        "weights": weights,
        "operations": operations,
    }


def kv_group_of(dims: Dimensions, precision: Precision) -> Json:
    return {
        "num_layers": dims.num_layers,
        "num_kv_heads": dims.num_kv_heads,
        "head_size": dims.head_size,
        "dtype": precision.kv_cache,
    }


def _place_values(graph: ir.Graph, dtype: str) -> tuple[dict[str, Json], int]:
    """Every activation but the logits, and the size of the arena that holds them."""
    step = {node: index for index, node in enumerate(graph)}
    values: dict[str, Json] = {}
    lifetimes: dict[str, Lifetime] = {}
    for node, first in step.items():
        for value in node.outputs:
            if not value.is_graph_output():
                name, width = str(value.name), g.width_of(value)
                last = max(step[reader] for reader in value.consumers())
                lifetimes[name] = Lifetime(width * NUMPY_TYPES[dtype].itemsize, first, last)
                values[name] = {"rows": g.rows_of(value), "dtype": dtype, "width": width}
    offsets, size = plan_arena(lifetimes)
    return {name: value | {"offset": offsets[name]} for name, value in values.items()}, size


class _Operations:
    """Spells each fused node as an operation of the plan. None stands for a field left out."""

    def __init__(self, file: EngineFile) -> None:
        self._file = file
        self._constants: dict[ir.Value, Json] = {}

    def lower(self, node: ir.Node) -> Json:
        names = [None if value is None else value.name for value in node.inputs]
        attributes = g.attributes_of(node)
        fields: Json
        match g.op_of(node):
            case "trtstack.Embedding":
                fields = {"op": "embedding", "table": names[0], "position_table": names[2]}
            case "trtstack.Norm":
                fields = {
                    "op": "norm",
                    "kind": attributes["kind"],
                    "epsilon": attributes["epsilon"],
                    "scale": self._constant(node.inputs[2]),
                    "bias": self._constant(node.inputs[3]),
                    "input": names[0],
                    "residual": names[1],
                    "sum": node.outputs[1].name if len(node.outputs) > 1 else None,
                }
            case "trtstack.Linear":
                fields = {
                    "op": "linear",
                    "weight": names[1],
                    "bias": self._constant(node.inputs[2]),
                    "activation": attributes["activation"],
                    "gated": bool(attributes["gated"]),
                    "input": names[0],
                }
            case "trtstack.Attention":
                frequencies = self._constant(node.inputs[2])
                fields = {
                    "op": "attention",
                    "num_heads": attributes["num_heads"],
                    "scale": attributes["scale"],
                    "kv_group": 0,
                    "kv_layer": attributes["layer"],
                    "k_scale": attributes.get("k_scale"),
                    "v_scale": attributes.get("v_scale"),
                    "rope": frequencies and {"inverse_frequencies": frequencies, "magnitude": 1.0},
                    "qkv": names[0],
                }
            case "trtstack.SelectRows":
                fields = {"op": "select_rows", "input": names[0]}
            case other:
                raise NotImplementedError(f"no pass fused {other} ({node.name}) into an operation")
        return fields | {"output": node.outputs[0].name}

    def _constant(self, value: ir.Value | None) -> Json | None:
        if value is None:
            return None
        if value not in self._constants:
            self._constants[value] = self._file.add(g.parameter_of(value).numpy())
        return self._constants[value]
