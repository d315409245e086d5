"""How tensor parallelism splits a matrix, which a family declares as it emits one."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

# What is dealt to the ranks.
Dimension = Literal[
    "heads",
    "kv_heads",
    "global_heads",
    "global_kv_heads",
    "latent_heads",
    "mlp",
    "shared_mlp",
    "expert_mlp",
    "state_keys",
    "state_values",
    "state_heads",
    "vocabulary",
]
# Of an activation's columns: these, one after another. With none, every rank has all of it.
Layout = tuple[Dimension, ...]
QKV: Layout = ("heads", "kv_heads", "kv_heads")
GLOBAL_QKV: Layout = ("global_heads", "global_kv_heads", "global_kv_heads")  # of another shape
LATENT_HEADS: Layout = ("latent_heads",)  # the heads have equal parts of it, whatever its width
STATE_QKV: Layout = ("state_keys", "state_keys", "state_values")  # of a recurrent layer
STATE_VALUES: Layout = ("state_values",)
MLPS: tuple[Layout, ...] = (("mlp",), ("shared_mlp",))
VOCABULARY: Layout = ("vocabulary",)

_KEY = "split"


@dataclass(frozen=True)
class Split:
    """A rank makes some of a matrix's outputs, or reads some of its inputs, or holds it whole."""

    outputs: Layout = ()
    inputs: Layout = ()
    rows_each: int = 1  # that make one output: 2 where gate and up alternate


WHOLE = Split()


def qkv_layout(*, is_global: bool) -> Layout:
    return GLOBAL_QKV if is_global else QKV


def by_outputs(*layout: Dimension) -> Split:
    return Split(outputs=layout)


def by_inputs(dimension: Dimension) -> Split:
    return Split(inputs=(dimension,))


@dataclass(frozen=True)
class Share:
    """One rank's part of each dimension, and of the experts."""

    heads: range
    kv_heads: range
    mlp: range
    shared_mlp: range
    experts: range
    expert_mlp: range  # of each of those
    vocabulary: range
    global_kv_heads: range
    state_groups: range = range(0)  # of the recurrent layers' heads

    @property
    def is_first(self) -> bool:
        """What a sum over ranks must count once is the first rank's."""
        return self.vocabulary.start == 0


def declare_split(parameter: ir.Value, split: Split) -> ir.Value:
    parameter.meta[_KEY] = split
    return parameter


def split_of(parameter: ir.Value) -> Split:
    split: Split = parameter.meta.get(_KEY, WHOLE)
    return split
