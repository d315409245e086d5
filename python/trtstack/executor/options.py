"""What the request and config classes share: every assignment is checked."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from trtstack.compat.rules import is_neutral

T = TypeVar("T")


def unsupported(default: T, *neutral: object) -> T:
    """A TensorRT-LLM option that trtstack lacks. It accepts only values that turn it off."""
    return dataclasses.field(default=default, repr=False, metadata={"neutral": (default, *neutral)})


def no_effect(default: T) -> T:
    """A TensorRT-LLM option that no result depends on here. It accepts any value."""
    return dataclasses.field(default=default, repr=False, metadata={"python_only": True})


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
            if not declared[name].metadata.keys() & {"neutral", "python_only"}
        }


def _check_field(owner: str, field: dataclasses.Field[Any], value: object) -> None:
    if "neutral" in field.metadata and not is_neutral(value, field.metadata["neutral"]):
        raise ValueError(
            f"{owner}.{field.name} is not supported by trtstack: leave it at {field.default}"
        )
    nested = field.metadata.get("kind", field.default_factory)
    if isinstance(nested, type) and not isinstance(value, nested):
        raise TypeError(f"{owner}.{field.name} must be a {nested.__name__}, not {value!r}")


def former_names(**current_by_former: str) -> Callable[[type[T]], type[T]]:
    """Lets the names that older TensorRT-LLM releases used serve as keywords and attributes."""

    def decorate(cls: Any) -> Any:
        init = cls.__init__

        @functools.wraps(init)
        def renaming_init(self: object, *args: object, **keywords: object) -> None:
            for former, current in current_by_former.items():
                if (value := keywords.pop(former, None)) is not None:
                    if keywords.get(current) is not None:
                        raise TypeError(f"{former} is an older name for {current}: give only one")
                    keywords[current] = value
            init(self, *args, **keywords)

        cls.__init__ = renaming_init
        for former, current in current_by_former.items():
            setattr(cls, former, _alias(current))
        return cls

    return decorate


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, new: setattr(self, name, new))
