"""What every kind of draft head leaves for the plan, and the parts that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.models.network import Network
from trtstack_builder.operations import Columns
from trtstack_builder.operations.columns import Piece

PREFIX = "draft"  # of its operations, and of the tensors of a head that has its own checkpoint
EMBEDDING = f"{PREFIX}.embed_tokens"
_MOST_PIECES = 3


@dataclass(frozen=True)
class Head:
    """The graph's further outputs are its logits and, unless it guesses blocks, its two states."""

    kind: str
    block: Json | None = None  # its `size` and `mask_token`
    name: str | None = None  # these two, of its own checkpoint
    files: tuple[Path, ...] = ()

    def plan_fields(self, graph: ir.Graph) -> Json:
        """For one rank's fused graph."""
        nodes, (logits, own_logits, *states) = list(graph), graph.outputs
        embedding = [node.name for node in nodes].index(EMBEDDING)
        if self.block is None:
            chain = dict(zip(("state", "next_state"), (x.name for x in states), strict=True))
            return {"first_operation": embedding, "logits": own_logits.name, "chain": chain}
        first = 1 + next(i for i, node in enumerate(nodes) if logits in node.outputs)
        block = self.block | {"first_operation": embedding}
        return {"first_operation": first, "logits": own_logits.name, "block": block}


def joined(net: Network, name: str, parts: Sequence[ir.Value]) -> ir.Value:
    """Side by side."""
    if len(parts) > _MOST_PIECES:
        first = joined(net, f"{name}.first", parts[: 1 - _MOST_PIECES])
        parts = [first, *parts[1 - _MOST_PIECES :]]
    pieces, width = [], 0
    for x in parts:
        pieces.append(Piece(x, 0, g.width_of(x), width))
        width += g.width_of(x)
    net.append(Columns.of(result := g.activation(name, g.TOKENS, width), pieces, ()))
    return result
