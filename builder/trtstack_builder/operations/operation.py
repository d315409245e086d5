"""What a fused operation provides. It is a node whose inputs and attributes have names."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

import onnx_ir as ir

from trtstack_builder import graph as g
from trtstack_builder.graph.splits import Layout, Share
from trtstack_builder.operations.arithmetic import Arithmetic, Array, Values
from trtstack_builder.quantize.formats import Role

Fields = dict[str, Any]
# A KV group and a layer within it: by Attention, or by a LatentReader and the name of its cache.
KvSlots = dict[ir.Node | tuple[ir.Node, str], tuple[int, int]]
_T = TypeVar("_T")


class Input(Generic[_T]):
    """Inputs are in the order declared. With `repeats`, the last takes all the rest."""

    def __init__(self, *, repeats: bool = False) -> None:
        self.repeats = repeats

    def __set_name__(self, owner: type["Operation"], name: str) -> None:
        self._index = len(owner.declared_inputs)
        owner.declared_inputs = owner.declared_inputs | {name: self}

    def __get__(self, node: ir.Node, owner: object) -> _T:
        return cast(_T, node.inputs[self._index :] if self.repeats else node.inputs[self._index])


class Setting(Generic[_T]):
    """An attribute of the node. One that was not given is None."""

    def __set_name__(self, owner: type["Operation"], name: str) -> None:
        self._name = name
        owner.declared_settings = (*owner.declared_settings, name)

    def __get__(self, node: ir.Node, owner: object) -> _T:
        attribute = node.attributes.get(self._name)
        return cast(_T, None if attribute is None else attribute.value)

    def __set__(self, node: ir.Node, value: _T) -> None:
        node.attributes[self._name] = ir.convenience.convert_attribute(self._name, cast(Any, value))


@dataclass(frozen=True)
class Flow:
    """How the activations that an operation reads and writes are split over ranks."""

    reads: Layout | None = ()  # None takes any
    writes: Layout = ()
    is_partial: bool = False  # whether only the sum of all ranks' outputs is the result
    partial_inputs: tuple[ir.Value, ...] = ()  # that it takes before the ranks have summed them


class Plan(Protocol):
    """The flat plan that an operation is being written into."""

    kv_slots: KvSlots

    def constant(self, value: ir.Value | None) -> Fields | None: ...

    def state(self, floats: int) -> int:
        """Sets a part of each slot of recurrent state aside, and returns its offset."""


class Operation(ir.Node):
    declared_inputs: ClassVar[dict[str, Input[Any]]] = {}
    declared_settings: ClassVar[tuple[str, ...]] = ()
    is_row_wise = False  # whether it needs nothing but its own row of each activation
    keeps_layout = False  # whether its output is split as its first input is
    output_types: ClassVar[dict[int, str]] = {}  # by index: those not of the activations' type

    def __init__(self, name: str | None, outputs: Sequence[ir.Value], **fields: Any) -> None:
        inputs: list[ir.Value | None] = []
        for field, declared in self.declared_inputs.items():
            inputs += fields.pop(field) if declared.repeats else [fields.pop(field, None)]
        if unknown := fields.keys() - self.declared_settings:
            raise TypeError(f"{type(self).__name__} has no {', '.join(sorted(unknown))}")
        settings = ir.convenience.convert_attributes(fields)
        super().__init__(
            g.DOMAIN, type(self).__name__, inputs, settings, outputs=outputs, name=name
        )

    @abstractmethod
    def plan_fields(self, plan: Plan) -> Fields:
        """All but `name` and `output`. A value stands for its name, and None is left out."""

    @abstractmethod
    def flow(self) -> Flow: ...

    def compute(self, math: Arithmetic, values: Values) -> list[Array]:
        """Its outputs in the whole model, as its header in cpp/runtime/engine/operations says."""
        raise NotImplementedError(f"{self.op_type} ({self.name}) has no reference arithmetic")

    def on_rank(self, share: Share) -> Fields:
        """The inputs and settings that differ there. Its matrices are cut as they were declared."""
        return {}

    def role_of(self, matrix: ir.Value) -> Role:
        raise NotImplementedError(f"{self.op_type} gives {matrix.name} no role")

    def is_routed_by(self, value: ir.Value) -> bool:
        """Whether it takes that input in float32, perhaps padded, from an unquantized matrix."""
        return False

    def stacks(self) -> list[tuple[ir.Value, ...]]:
        """Its matrices. Those of one stack run as one, so they must be stored alike."""
        return [(value,) for value in self.inputs if g.is_matrix(value)]

    def calibrated_matrices(self) -> Sequence[ir.Value]:
        """Those that multiply its first input, by which calibration rounds them."""
        return ()

    @property
    def output(self) -> ir.Value:
        return self.outputs[0]

    def fields(self) -> Fields:
        return {name: getattr(self, name) for name in self.declared_inputs} | g.attributes_of(self)

    @classmethod
    def all_in(cls, graph: ir.Graph) -> list[Self]:
        return [node for node in graph if isinstance(node, cls)]

    @classmethod
    def private_producer(cls, value: ir.Value | None) -> Self | None:
        """The one that makes a value, if the value has one reader, so that the two may be fused."""
        if value is None or len(value.uses()) != 1 or value.is_graph_output():
            return None
        return producer if isinstance(producer := value.producer(), cls) else None

    @classmethod
    def replace(cls, old: ir.Node, name: str | None, **fields: Any) -> None:
        g.replace(old, old.outputs, cls(name, g.twins(old.outputs), **fields))

    def absorb(self, reader: ir.Node, **changes: Any) -> None:
        """With these changes it also does the work of its only reader, whose place it takes."""
        self.replace(reader, self.name, **self.fields() | changes)


def operations_in(graph: ir.Graph) -> list[Operation]:
    """All nodes of a graph that has been lowered."""
    return cast(list[Operation], list(graph))


def role_of(matrix: ir.Value) -> Role:
    reader = matrix.consumers()[0]
    assert isinstance(reader, Operation)
    return reader.role_of(matrix)


def layout_of(activation: ir.Value) -> Layout:
    while isinstance(producer := activation.producer(), Operation) and producer.keeps_layout:
        activation = g.operand(producer, 0)
    assert isinstance(producer, Operation)
    return producer.flow().writes
