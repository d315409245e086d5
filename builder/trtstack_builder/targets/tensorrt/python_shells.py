"""Python IPluginV3s over plugins/tensorrt/c_api.h, for where the C++ shells are not installed.

They can build an engine, and not run one. The engine is the one that the C++ shells would build.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from trtstack_builder.graph import DOMAIN

_ANY_ROWS = -1
_FIELD_TYPES = {1: np.float32, 5: np.int32}
_alive: list[object] = []  # TensorRT keeps only pointers to what it is given


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class Shape(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("rows", c_int64), ("width", c_int64))


class Tensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_int32), ("shape", Shape), ("rows_of", c_int32))


class Signature(ctypes.Structure):
    _fields_ = (
        ("fields", POINTER(Field)),
        ("num_fields", c_int32),
        ("inputs", POINTER(Tensor)),
        ("num_inputs", c_int32),
        ("outputs", POINTER(Tensor)),
        ("num_outputs", c_int32),
        ("workspace_bytes", c_size_t),
    )


class Contracts:
    """The C interface. A failure is a ValueError."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        for name in ("version", "operation", "error"):
            getattr(library, f"trtstack_plugin_{name}").restype = c_char_p
        library.trtstack_plugin_declared_field.restype = POINTER(Field)
        library.trtstack_plugin_create.restype = c_void_p
        library.trtstack_plugin_signature.restype = POINTER(Signature)
        self.version: str = library.trtstack_plugin_version().decode()

    def operations(self) -> list[str]:
        return [name.decode() for name in _until_null(self._library.trtstack_plugin_operation)]

    def declared_fields(self, operation: str) -> list[Field]:
        declared = self._library.trtstack_plugin_declared_field
        return [field.contents for field in _until_null(lambda i: declared(operation.encode(), i))]

    def create(self, operation: str, fields: Sequence[Field]) -> c_void_p:
        """The plugin lives as long as the process, which makes one engine."""
        array = (Field * len(fields))(*fields)
        plugin = self._library.trtstack_plugin_create(operation.encode(), array, len(fields))
        self._check(plugin is not None)
        return c_void_p(plugin)

    def signature(self, plugin: c_void_p) -> Signature:
        signature: Signature = self._library.trtstack_plugin_signature(plugin).contents
        return signature

    def check_types(self, plugin: c_void_p, types: Sequence[int]) -> None:
        array = (c_int32 * len(types))(*types)
        self._check(self._library.trtstack_plugin_check_types(plugin, array, len(types)) == 0)

    def check_shapes(self, plugin: c_void_p, shapes: Sequence[Shape]) -> None:
        array = (Shape * len(shapes))(*shapes)
        self._check(self._library.trtstack_plugin_check_shapes(plugin, array, len(shapes)) == 0)

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise ValueError(self._library.trtstack_plugin_error().decode())


def register(trt: Any, registry: Any, path: str, report_error: Callable[[str], None]) -> None:
    contracts = Contracts(path)

    def reporting(call: Callable[..., Any], *arguments: Any) -> Any:
        """TensorRT fails the build for an exception, but does not always say what it was."""
        try:
            return call(*arguments)
        except ValueError as error:
            report_error(str(error))
            raise

    shell_class = _shell_class(trt, contracts, reporting)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, operation: str) -> None:
            super().__init__()
            self.name, self.plugin_namespace = operation, DOMAIN
            self.plugin_version = contracts.version
            self.field_names = _collection(trt, contracts.declared_fields(operation))

        def create_plugin(self, layer_name: str, collection: Any, phase: Any) -> Any:
            given = [(field.name, field.data, field.type) for field in collection if field.size]
            fields = [
                Field(name.encode(), data.ctypes.data, int(kind), data.size)
                for name, data, kind in given
            ]
            return shell_class(self.name, reporting(contracts.create, self.name, fields))

    for operation in contracts.operations():
        _alive.append(creator := Creator(operation))
        registry.register_creator(creator, DOMAIN)


def _shell_class(trt: Any, contracts: Contracts, reporting: Callable[..., Any]) -> Any:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Shell(*bases):  # type: ignore[misc]
        def __init__(self, operation: str, plugin: c_void_p) -> None:
            for base in bases:
                base.__init__(self)
            self._plugin, self._signature = plugin, (signature := contracts.signature(plugin))
            self._inputs = signature.inputs[: signature.num_inputs]
            self._outputs = signature.outputs[: signature.num_outputs]
            self._fields = _collection(trt, signature.fields[: signature.num_fields])
            self.plugin_name, self.plugin_namespace = operation, DOMAIN
            self.plugin_version, self.num_outputs = contracts.version, signature.num_outputs

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Shell(self.plugin_name, self._plugin)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, types: Any) -> list[Any]:
            reporting(contracts.check_types, self._plugin, [int(kind) for kind in types])
            return [trt.DataType(output.type) for output in self._outputs]

        def get_output_shapes(self, inputs: Any, shape_inputs: Any, builder: Any) -> list[Any]:
            reporting(contracts.check_shapes, self._plugin, [_shape_of(dims) for dims in inputs])
            return [
                trt.DimsExprs([inputs[output.rows_of][0], builder.constant(output.shape.width)])
                for output in self._outputs
            ]

        def supports_format_combination(self, position: int, tensors: Any, count: int) -> bool:
            given, expected = tensors[position].desc, (self._inputs + self._outputs)[position]
            linear = given.format == trt.TensorFormat.LINEAR
            return bool(linear and int(given.type) == expected.type)

        def get_workspace_size(self, inputs: Any, outputs: Any) -> int:
            return int(self._signature.workspace_bytes)

        def _do_nothing(self, *arguments: Any) -> None:
            """As the C++ shells do while an engine is being built."""

        configure_plugin = on_shape_change = set_tactic = enqueue = _do_nothing

    return Shell


def _until_null(item_at: Callable[[int], Any]) -> Iterator[Any]:
    return itertools.takewhile(bool, map(item_at, itertools.count()))


def _shape_of(dims: Any) -> Shape:
    extents = [dims[axis] for axis in range(len(dims))]
    known = [d.get_constant_value() if d.is_constant() else _ANY_ROWS for d in extents]
    return Shape(len(dims), *known[:2])


def _collection(trt: Any, fields: Sequence[Field]) -> Any:
    def convert(field: Field) -> Any:
        content = ctypes.string_at(field.data, 4) if field.data else b""
        _alive.append(data := np.frombuffer(content, _FIELD_TYPES[field.type]))
        return trt.PluginField(field.name.decode(), data, trt.PluginFieldType(field.type))

    _alive.append(converted := [convert(field) for field in fields])
    return trt.PluginFieldCollection(converted)
