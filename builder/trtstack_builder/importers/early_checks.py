"""Refuses from a quantized checkpoint's config what its tensors would show once downloaded."""

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.errors import BuildError
from trtstack_builder.importers.coverage import HEAD
from trtstack_builder.importers.stored_layer import count_groups
from trtstack_builder.importers.tensors import QuantizedTensors
from trtstack_builder.parameter import partly_quantized
from trtstack_builder.passes.experts import EXPERTS, experts_of
from trtstack_builder.passes.formats import quantized_vocabulary, role_of
from trtstack_builder.targets.target import Target


def check_scheme(graph: ir.Graph, tensors: QuantizedTensors, target: Target) -> None:
    """`graph` is fused, and `tensors` need not be open."""
    scheme, head = tensors.scheme, f"{HEAD}.weight"
    if head in graph.initializers and tensors.is_said_to_be_quantized(head):
        raise quantized_vocabulary(head)
    for matrices in _matrices_that_run_as_one(graph):
        sources = [(name, m) for m in matrices for name in g.parameter_of(m).sources]
        said = {tensors.is_said_to_be_quantized(name): (name, m) for name, m in reversed(sources)}
        if True not in said:
            continue
        name, matrix = said[True]
        if False in said:
            raise partly_quantized([name, said[False][0]])
        layer = name.removesuffix(".weight")
        count_groups(layer, g.parameter_of(matrix).columns, scheme.group_size)
        is_last_of_expert = role_of(matrix) == "expert" and len(sources) == len(matrices)
        if is_last_of_expert and scheme.input_transform and not target.transforms_expert_inputs:
            raise BuildError(
                f"config.json gives {layer} {scheme.input_transform}, but on the {target.name} "
                f"target {scheme.input_transform} is not supported in experts: use --target cpu"
            )


def _matrices_that_run_as_one(graph: ir.Graph) -> list[tuple[ir.Value, ...]]:
    weights = [g.operand(node, 1) for node in g.nodes_of(graph, "trtstack.Linear")]
    groups: list[tuple[ir.Value, ...]] = [(w,) for w in weights if role_of(w) == "linear"]
    for node in g.nodes_of(graph, EXPERTS):
        groups += zip(*experts_of(node), strict=True)
    return groups
