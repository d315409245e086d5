from trtstack_builder import graph as g
from trtstack_builder import operations as ops
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.targets.tensorrt import products
from trtstack_builder.targets.tensorrt.lowering import Lowering


def lower(node: ops.Embedding, lowering: Lowering) -> list[str]:
    out, table = lowering.out, lowering.weight(node.table)
    if node.first_token is not None:
        x = _look_up_own_tokens(lowering, *table, node.first_token)
    else:
        x = products.look_up(out, *table, g.INPUT_IDS)
    if node.scale not in (None, 1):
        scaled = out.op("Mul", out.cast(x, "float32"), out.constant([[node.scale]], "float32"))
        x = out.cast(scaled, out.dtype)
    if node.position_table is not None:
        places = products.look_up(out, *lowering.weight(node.position_table), g.POSITIONS)
        x = out.op("Add", x, places)
    return [x]


def _look_up_own_tokens(lowering: Lowering, name: str, table: Json, first_token: int) -> str:
    """A token of another rank reads the nearest row, which is then multiplied by zero."""
    out = lowering.out
    rows = out.op("Sub", g.INPUT_IDS, out.constant([first_token], "int32"))
    nearest = out.op("Max", rows, out.constant([0], "int32"))
    nearest = out.op("Min", nearest, out.constant([table["rows"] - 1], "int32"))
    is_own = out.cast(out.op("Equal", rows, nearest), out.dtype)
    found = products.look_up(out, name, table, nearest)
    return out.op("Mul", found, out.op("Unsqueeze", is_own, out.indices(1)))
