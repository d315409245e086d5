"""The fused operations, all that a target is given. cpp/runtime/engine/operations defines them."""

from trtstack_builder.operations.all_reduce import AllReduce
from trtstack_builder.operations.attention import Attention
from trtstack_builder.operations.columns import Columns
from trtstack_builder.operations.elementwise import Elementwise
from trtstack_builder.operations.embedding import Embedding
from trtstack_builder.operations.experts import Experts
from trtstack_builder.operations.linear import Linear
from trtstack_builder.operations.norm import Norm
from trtstack_builder.operations.operation import Operation, operations_in, role_of
from trtstack_builder.operations.select_rows import SelectRows

__all__ = [
    "AllReduce",
    "Attention",
    "Columns",
    "Elementwise",
    "Embedding",
    "Experts",
    "Linear",
    "Norm",
    "Operation",
    "SelectRows",
    "operations_in",
    "role_of",
]
