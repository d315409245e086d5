"""Lowers a fused graph to the flat plan that the cpu and cuda targets share."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.engine.engine_file import EngineFile, Json
from trtstack_builder.graph.parameter import Floats
from trtstack_builder.graph.splits import VOCABULARY, split_of
from trtstack_builder.models.network import Dimensions
from trtstack_builder.operations import AllReduce, Attention, Linear, Norm, Operation, operations_in
from trtstack_builder.operations.latent_cache import LatentReader
from trtstack_builder.operations.operation import KvSlots, layout_of
from trtstack_builder.operations.pool import Pool
from trtstack_builder.quantize.formats import NUMPY_TYPES
from trtstack_builder.targets.arena import ALIGNMENT, Lifetime, plan_arena
from trtstack_builder.targets.target import Precision
from trtstack_builder.targets.weights import without_none
from trtstack_machine.plan_sizes import kv_layer_bytes


def lower(
    graph: ir.Graph,
    dims: Dimensions,
    precision: Precision,
    weights: dict[str, Json],
    file: EngineFile,
) -> Json:
    """Returns the plan. `file` already holds the `weights`, and gets the graph's vectors."""
    kv_groups, kv_slots = kv_groups_of(graph, precision)
    logits_width = logits_width_of(graph, weights)
    plan = _Plan(file, kv_slots, logits_width, weights)
    operations = [plan.spell(node) for node in operations_in(graph)]
    values, arena_bytes_per_row = _place_values(graph, precision.values, weights)
    for logits in filter(_is_logits, graph.outputs):
        values[str(logits.name)] = {"rows": g.OUTPUTS, "dtype": "float32", "width": logits_width}
    return {
        "vocab_size": dims.vocab_size,
        "arena_bytes_per_row": arena_bytes_per_row,
        "kv_groups": kv_groups,
        **({"state_bytes": plan.state_bytes} if plan.state_bytes else {}),
        "values": values,
        "weights": weights,
        "operations": operations,
    }


def lower_tower(
    graph: ir.Graph, precision: Precision, weights: dict[str, Json], file: EngineFile, patches: int
) -> Json:
    """A vision tower's plan. It has an output row for so many `patches`, which share its room."""
    nodes, plan = operations_in(graph), _Plan(file, {}, 0, weights)
    step: dict[ir.Node, int] = {node: index for index, node in enumerate(nodes)}
    values: dict[str, Json] = {}
    lifetimes: dict[str, Lifetime] = {}
    for first, node in enumerate(nodes):
        for value in node.outputs:
            name, rows, width = str(value.name), g.rows_of(value), g.width_of(value)
            dtype = "float32" if value.is_graph_output() else precision.values
            size = -(-width * NUMPY_TYPES[dtype].itemsize // (patches if rows == g.OUTPUTS else 1))
            readers = (_last_step_of(reader, step) for reader in value.consumers())
            lifetimes[name] = Lifetime(size, first, max(readers, default=len(nodes)))
            values[name] = {"rows": rows, "dtype": dtype, "width": width}
    offsets, size = plan_arena(lifetimes)
    return {
        "arena_bytes_per_row": size,
        "outputs": {"features": [value.name for value in graph.outputs]},
        "values": {name: value | {"offset": offsets[name]} for name, value in values.items()},
        "weights": weights,
        "operations": [plan.spell(node) for node in nodes],
    }


def _is_logits(value: ir.Value) -> bool:
    """Or what stands for them. A draft head has its own, and its states are outputs too."""
    if value.graph is None or not value.is_graph_output():
        return False
    return value is value.graph.outputs[0] or layout_of(value) == VOCABULARY


def logits_width_of(graph: ir.Graph, weights: dict[str, Json]) -> int:
    """The head may have been padded."""
    if isinstance(graph.outputs[0].producer(), Pool):
        return g.width_of(graph.outputs[0])
    head = next(node for node in Linear.all_in(graph) if node.is_head)
    return int(weights[str(head.weight.name)]["rows"])


def padded(vector: ir.Value, logits_width: int, weights: dict[str, Json]) -> Floats:
    """A vector's numbers. One that applies to the logits, or a router's, is as wide as they are."""
    numbers = np.asarray(g.parameter_of(vector).numpy(), np.float32)
    width = logits_width if split_of(vector).outputs == VOCABULARY else len(numbers)
    if isinstance(reader := vector.consumers()[0], Linear) and reader.is_router:
        width = weights[str(reader.weight.name)]["rows"]
    return np.pad(numbers, (0, width - len(numbers)))


def kv_groups_of(graph: ir.Graph, precision: Precision) -> tuple[list[Json], KvSlots]:
    """Layers of one window, shape and type share a group. Full attention comes first."""
    if readers := [node for node in graph if isinstance(node, LatentReader)]:
        return _latent_groups(readers, precision)
    members: dict[tuple[int, int, int, str, bool, int, int], list[ir.Node]] = {}
    attentions = Attention.all_in(graph)
    first_writers = {node.layer: node for node in reversed(attentions)}
    for node in (each for each in attentions if first_writers[each.layer] is each):
        dtype = node.kv_dtype or precision.kv_cache
        if precision.prefers_int16_cache and node.head_size % 16 == 0 and node.soft_cap is None:
            dtype = "int16"
        kind = node.window or 0, node.num_kv_heads, node.head_size, dtype, bool(node.chunked)
        members.setdefault((*kind, node.lookahead or 0, node.num_heads), []).append(node)
    groups: list[Json] = []
    slots: KvSlots = {}
    for (window, num_kv_heads, head_size, dtype, is_chunked, ahead, _), nodes in sorted(
        members.items()
    ):
        slots |= {node: (len(groups), index) for index, node in enumerate(nodes)}
        layer = {"num_kv_heads": num_kv_heads, "head_size": head_size, "dtype": dtype}
        group = {
            "kind": "paged_kv",
            "bytes_per_token": len(nodes) * kv_layer_bytes(layer),
            "num_layers": len(nodes),
            **layer,
            "window": window or None,
            "chunked": is_chunked or None,
            "lookahead": ahead or None,
        }
        groups.append(without_none(group))
    return groups, {node: slots[first_writers[node.layer]] for node in attentions}


def _latent_groups(readers: list[LatentReader], precision: Precision) -> tuple[list[Json], KvSlots]:
    """Their rows are always floats."""
    caches = {(node, name): shape for node in readers for name, shape in node.caches().items()}
    groups: list[Json] = []
    slots: KvSlots = {}
    for shape in sorted(set(caches.values())):
        members = [cache for cache in caches if caches[cache] == shape]
        slots |= {cache: (len(groups), index) for index, cache in enumerate(members)}
        group = {
            "kind": "latent",
            "num_layers": len(members),
            "num_kv_heads": 1,
            "head_size": shape.width,
            "dtype": precision.kv_cache,
            "period": shape.period,
            "window": shape.window or None,
        }
        group["bytes_per_token"] = len(members) * kv_layer_bytes(group)
        groups.append(without_none(group))
    return groups, slots


def _place_values(
    graph: ir.Graph, usual_dtype: str, weights: dict[str, Json]
) -> tuple[dict[str, Json], int]:
    """Every activation but the logits, and the size of the arena that holds them."""
    step = {node: index for index, node in enumerate(graph)}
    values: dict[str, Json] = {}
    lifetimes: dict[str, Lifetime] = {}
    for first, node in enumerate(operations_in(graph)):
        for index, value in enumerate(node.outputs):
            if not _is_logits(value):
                name, width = str(value.name), g.width_of(value)
                dtype = node.output_types.get(index, usual_dtype)
                if isinstance(node, Linear) and node.is_router:  # whose matrix may have been padded
                    width, dtype = weights[str(node.weight.name)]["rows"], "float32"
                elif layout_of(value) == VOCABULARY:
                    width, dtype = logits_width_of(graph, weights), "float32"
                last = max((_last_step_of(each, step) for each in value.consumers()), default=first)
                last = len(step) if value.is_graph_output() else last
                lifetimes[name] = Lifetime(width * NUMPY_TYPES[dtype].itemsize, first, last)
                values[name] = {"rows": g.rows_of(value), "dtype": dtype, "width": width}
    offsets, size = plan_arena(lifetimes)
    return {name: value | {"offset": offsets[name]} for name, value in values.items()}, size


def _last_step_of(reader: ir.Node, step: dict[ir.Node, int]) -> int:
    """An all-reduce may run as one with the norm after it, and a norm with the product after it.

    The first then still reads while the second writes.
    """
    following = step[reader] + 1
    is_prologue = isinstance(reader, Norm) and any(
        isinstance(node, Linear) and step[node] == following for node in reader.output.consumers()
    )
    return following if is_prologue or isinstance(reader, AllReduce) else step[reader]


class _Plan:
    def __init__(
        self, file: EngineFile, kv_slots: KvSlots, logits_width: int, weights: dict[str, Json]
    ) -> None:
        self._file, self.kv_slots, self._logits_width = file, kv_slots, logits_width
        self._weights = weights
        self._constants: dict[ir.Value, Json] = {}
        self.state_bytes = 0

    def spell(self, node: Operation) -> Any:
        return _as_json({"name": node.name, **node.plan_fields(self), "output": node.output})

    def state(self, floats: int) -> int:
        offset = self.state_bytes
        self.state_bytes += 4 * floats + -4 * floats % ALIGNMENT
        return offset

    def constant(self, value: ir.Value | None) -> Json | None:
        if value is None:
            return None
        if value not in self._constants:
            self._constants[value] = self._file.add(
                padded(value, self._logits_width, self._weights)
            )
        return self._constants[value]


def _as_json(field: Any) -> Any:
    if isinstance(field, dict):
        return {name: _as_json(each) for name, each in without_none(field).items()}
    if isinstance(field, list):
        return [_as_json(each) for each in field]
    return field.name if isinstance(field, ir.Value) else field
