"""Structured output: what a request asks for, and where the executor finds llguidance."""

import enum
import functools
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from trtstack import _executor
from trtstack.engine import Engine, EngineError
from trtstack.executor.options import Options, foreign, python_only

_TOKENIZER = "tokenizer.json"
_INSTALL = "install trtstack with its [serve] extra, or `pip install llguidance`"


@dataclass
class GuidedDecodingParams(Options):
    """Restricts a request's output to a language."""

    class GuideType(enum.Enum):
        JSON = 0  # any JSON object; it takes no guide
        JSON_SCHEMA = 1
        REGEX = 2
        EBNF_GRAMMAR = 3  # GBNF, or llguidance's dialect of Lark

    guide_type: GuideType
    guide: str | None = None

    def __post_init__(self) -> None:
        self._to_native()

    def _check(self, name: str, value: object) -> None:
        if name == "guide_type" and not isinstance(value, self.GuideType):
            raise TypeError(f"GuidedDecodingParams.guide_type must be a GuideType, not {value!r}")
        if name == "guide" and not isinstance(value, str):
            raise TypeError(f"GuidedDecodingParams.guide must be text, not {type(value).__name__}")

    def _to_native(self) -> dict[str, Any]:
        if (self.guide is None) != (self.guide_type is self.GuideType.JSON):
            wanted = "needs a" if self.guide is None else "takes no"
            raise ValueError(f"the guide type {self.guide_type.name} {wanted} guide")
        if self.guide_type is self.GuideType.EBNF_GRAMMAR:
            return {"guide_type": _executor.GuideType.LARK_GRAMMAR, "guide": as_lark(self.guide)}
        return {"guide_type": _executor.GuideType[self.guide_type.name], "guide": self.guide}


@dataclass
class GuidedDecodingConfig(Options):
    """Needed only for an engine that has no tokenizer, or to use another one."""

    class GuidedDecodingBackend(enum.Enum):
        XGRAMMAR = 0  # llguidance reads its schemas and grammars too
        LLGUIDANCE = 1

    backend: GuidedDecodingBackend = python_only(GuidedDecodingBackend.LLGUIDANCE)
    encoded_vocab: Sequence[str] | None = foreign(None)  # the tokenizer has it
    tokenizer_str: str | None = None  # the text of a tokenizer.json
    stop_token_ids: Sequence[int] | None = None  # for a request with no end ids of its own
    _: KW_ONLY
    library: str | os.PathLike[str] | None = None  # None: the llguidance package's


def complete_for_engine(given: dict[str, Any] | None, engine_dir: Path) -> dict[str, Any]:
    """Fills in what a native GuidedDecodingConfig leaves out. It loads nothing."""
    defaults = {"library": _find_library(), **_engine_defaults(engine_dir)}
    return defaults | {name: value for name, value in (given or {}).items() if value is not None}


def _find_library() -> Path | None:
    package = importlib.util.find_spec("llguidance")
    if package is None or package.origin is None:
        return None
    return next(Path(package.origin).parent.glob("_lib*.so"), None)


def _engine_defaults(engine_dir: Path) -> dict[str, Any]:
    try:
        engine = Engine.open(engine_dir)
    except EngineError:  # the executor says what is wrong with the engine
        return {}
    tokenizer_file = engine_dir / _TOKENIZER if _TOKENIZER in engine.files else None
    return {"tokenizer_file": tokenizer_file, "stop_token_ids": engine.eos_token_ids}


@functools.lru_cache(maxsize=16)
def as_lark(grammar: str) -> str:
    limit = _executor.MAX_GUIDE_BYTES
    if len(grammar) > limit:  # converting takes most of a second for each megabyte
        raise ValueError(f"the grammar has {len(grammar)} characters; the limit is {limit}")
    try:
        from llguidance.gbnf_to_lark import any_to_lark
    except ImportError:
        raise ValueError(f"grammars need llguidance: {_INSTALL}") from None
    try:
        return str(any_to_lark(grammar))
    except Exception as error:  # the converter raises nothing more specific
        raise ValueError(f"the grammar is neither valid GBNF nor Lark: {error}") from None
