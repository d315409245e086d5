"""What the request and config classes share: every assignment is checked."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from trtstack.compat.engine_options import ENGINE_OPTIONS
from trtstack.compat.request_options import SAMPLING_OPTIONS
from trtstack.compat.rules import Translation

T = TypeVar("T")


def foreign(default: T) -> T:
    """An option of TensorRT-LLM's that trtstack lacks. Its rule says which values are accepted."""
    return dataclasses.field(default=default, repr=False, metadata={"foreign": True})


def python_only(default: T) -> T:
    """An option that is handled here, and so is kept from the C++ module."""
    return dataclasses.field(default=default, metadata={"python_only": True})


def optional_part(kind: type[T]) -> T | None:
    """A field that holds None, or another `Options` of this kind."""
    return dataclasses.field(default=None, metadata={"kind": kind})


class Options:
    """Base of the mutable dataclasses that describe a request or an executor.

    Assigning a list or another `Options` stores a copy, as TensorRT-LLM's C++ classes do: programs
    rely on it when they change one `SamplingConfig` between requests.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def _check(self, name: str, value: object) -> None:
        """Raises if the field `name` may not take `value`."""

    def _assign(self, name: str, value: object) -> None:
        owner = type(self)
        field = self.__dataclass_fields__.get(name)
        if field is None:
            if not isinstance(getattr(owner, name, None), property):
                raise AttributeError(f"{owner.__name__} has no attribute {name!r}")
        elif value is not field.default:
            _check_field(owner.__name__, field, value)
            self._check(name, value)
            if isinstance(value, list | dict | Options):
                value = copy.copy(value)
        object.__setattr__(self, name, value)

    if not TYPE_CHECKING:  # a type checker would take any attribute for valid
        __setattr__ = _assign

    def _to_native(self) -> dict[str, Any]:
        """The fields, as the C++ module reads them. It refuses those that it does not know."""
        declared = self.__dataclass_fields__
        return {
            name: value._to_native() if isinstance(value, Options) else value
            for name, value in vars(self).items()
            if not declared[name].metadata.keys() & {"foreign", "python_only"}
        }


def _check_field(owner: str, field: dataclasses.Field[Any], value: object) -> None:
    if "foreign" in field.metadata:
        rules = SAMPLING_OPTIONS if field.name in SAMPLING_OPTIONS else ENGINE_OPTIONS
        Translation(rules, lambda name, _: f"{owner}.{name}").read({field.name: value})
    nested = field.metadata.get("kind", field.default_factory)
    if isinstance(nested, type) and not isinstance(value, nested):
        raise TypeError(f"{owner}.{field.name} must be a {nested.__name__}, not {value!r}")
