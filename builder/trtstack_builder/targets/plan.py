"""Lowers a fused graph to the flat plan that the cpu and cuda targets share."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.models.network import Dimensions
from trtstack_builder.passes.experts import experts_of, is_router
from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.targets.arena import Lifetime, plan_arena
from trtstack_builder.targets.engine_file import EngineFile, Json
from trtstack_builder.targets.target import Precision
from trtstack_builder.targets.weights import without_none

KvSlots = dict[ir.Node, tuple[int, int]]  # each Attention's KV group, and its layer within that


def lower(
    graph: ir.Graph,
    dims: Dimensions,
    precision: Precision,
    weights: dict[str, Json],
    file: EngineFile,
) -> Json:
    """Returns the plan. `file` already holds the `weights`, and gets the graph's vectors."""
    kv_groups, kv_slots = kv_groups_of(graph, precision)
    lowering = _Operations(file, kv_slots)
    operations = [{"name": node.name} | without_none(lowering.lower(node)) for node in graph]
    values, arena_bytes_per_row = _place_values(graph, precision.values, weights)
    logits_width = weights[str(operations[-1]["weight"])]["rows"]  # the head may have been padded
    values[str(graph.outputs[0].name)] = {
        "rows": g.OUTPUTS,
        "dtype": "float32",
        "width": logits_width,
    }
    return {
        "vocab_size": dims.vocab_size,
        "arena_bytes_per_row": arena_bytes_per_row,
        "kv_groups": kv_groups,
        "values": values,
        "weights": weights,
        "operations": operations,
    }


def kv_groups_of(graph: ir.Graph, precision: Precision) -> tuple[list[Json], KvSlots]:
    """Layers of one window, shape and type share a group. Full attention comes first."""
    members: dict[tuple[int, int, int, str], list[ir.Node]] = {}
    for node in g.nodes_of(graph, "trtstack.Attention"):
        attributes = g.attributes_of(node)
        shape = attributes["num_kv_heads"], attributes["head_size"]
        dtype = attributes.get("kv_dtype", precision.kv_cache)
        members.setdefault((attributes.get("window", 0), *shape, dtype), []).append(node)
    groups: list[Json] = []
    slots: KvSlots = {}
    for window, num_kv_heads, head_size, dtype in sorted(members):
        nodes = members[window, num_kv_heads, head_size, dtype]
        slots |= {node: (len(groups), layer) for layer, node in enumerate(nodes)}
        group = {
            "num_layers": len(nodes),
            "num_kv_heads": num_kv_heads,
            "head_size": head_size,
            "dtype": dtype,
            "window": window or None,
        }
        groups.append(without_none(group))
    return groups, slots


def _place_values(
    graph: ir.Graph, usual_dtype: str, weights: dict[str, Json]
) -> tuple[dict[str, Json], int]:
    """Every activation but the logits, and the size of the arena that holds them."""
    step = {node: index for index, node in enumerate(graph)}
    values: dict[str, Json] = {}
    lifetimes: dict[str, Lifetime] = {}
    for node, first in step.items():
        for value in node.outputs:
            if not value.is_graph_output():
                name, width, dtype = str(value.name), g.width_of(value), usual_dtype
                if is_router(node):  # whose matrix may have been padded
                    width, dtype = weights[str(g.operand(node, 1).name)]["rows"], "float32"
                last = max(step[reader] for reader in value.consumers())
                lifetimes[name] = Lifetime(width * NUMPY_TYPES[dtype].itemsize, first, last)
                values[name] = {"rows": g.rows_of(value), "dtype": dtype, "width": width}
    offsets, size = plan_arena(lifetimes)
    return {name: value | {"offset": offsets[name]} for name, value in values.items()}, size


class _Operations:
    """Spells each fused node as an operation of the plan. None stands for a field left out."""

    def __init__(self, file: EngineFile, kv_slots: KvSlots) -> None:
        self._file = file
        self._kv_slots = kv_slots
        self._constants: dict[ir.Value, Json] = {}

    def lower(self, node: ir.Node) -> Json:
        names = [None if value is None else value.name for value in node.inputs]
        attributes = g.attributes_of(node)
        fields: Json
        match g.op_of(node):
            case "trtstack.Embedding":
                fields = {
                    "op": "embedding",
                    "table": names[0],
                    "first_token": attributes.get("first_token"),
                    "scale": attributes.get("scale"),
                    "position_table": names[2],
                }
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
                    "soft_cap": attributes.get("soft_cap"),
                    "input": names[0],
                }
            case "trtstack.Attention":
                fields = self._attention(node) | {"qkv": names[0]}
            case "trtstack.Experts":
                fields = {
                    "op": "experts",
                    "experts": [{"gate_up": a.name, "down": b.name} for a, b in experts_of(node)],
                    "first_expert": attributes.get("first_expert"),
                    "num_experts": attributes["num_experts"],
                    "top_k": attributes["top_k"],
                    "normalize": bool(attributes["normalize"]),
                    "activation": attributes["activation"],
                    "router_logits": names[1],
                    "input": names[0],
                }
            case "trtstack.AllReduce":
                fields = {"op": "all_reduce", "input": names[0]}
            case "trtstack.SelectRows":
                fields = {"op": "select_rows", "input": names[0]}
            case other:
                raise NotImplementedError(f"no pass fused {other} ({node.name}) into an operation")
        return fields | {"output": node.outputs[0].name}

    def _attention(self, node: ir.Node) -> Json:
        attributes, (group, layer) = g.attributes_of(node), self._kv_slots[node]
        frequencies, q_scale, k_scale, long_frequencies = map(self._constant, node.inputs[2:])
        rope = {"inverse_frequencies": frequencies, "magnitude": attributes.get("rope_magnitude")}
        rope["long_inverse_frequencies"] = long_frequencies
        qk_norm = {"q_scale": q_scale, "k_scale": k_scale, "epsilon": attributes.get("qk_epsilon")}
        return {
            "op": "attention",
            "num_heads": attributes["num_heads"],
            "scale": attributes["scale"],
            "soft_cap": attributes.get("soft_cap"),
            "kv_group": group,
            "kv_layer": layer,
            "k_scale": attributes.get("k_scale"),
            "v_scale": attributes.get("v_scale"),
            "qk_norm": q_scale and qk_norm,
            "rope": frequencies and without_none(rope),
        }

    def _constant(self, value: ir.Value | None) -> Json | None:
        if value is None:
            return None
        if value not in self._constants:
            self._constants[value] = self._file.add(g.parameter_of(value).numpy())
        return self._constants[value]
