"""Where a model's parameters come from: safetensors files, or a random number generator."""

import math
import re
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.raw import RawTensor, raw_tensors
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.checkpoint.stacked import Stacking, unstacked
from trtstack_builder.errors import BuildError, listing
from trtstack_builder.graph.parameter import Floats, Parameter, from_array

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ID_TYPES = ("I64", "I32")
_ROWS_PER_COMPARISON = 1024


class UntiedError(BuildError):
    """The model has to be defined again, with a head of its own."""


class Tensors(Protocol):
    """A family declares its parameters first, so a bad config fails before any download."""

    def declare(
        self, name: str, dims: Sequence[int], *, transposed: bool = False, twin: str | None = None
    ) -> Parameter:
        """`transposed`: stored as [inputs, outputs]. `twin`: a tied tensor's other name."""

    def declare_ids(self, name: str, dims: Sequence[int], limit: int) -> Parameter:
        """Whole numbers from 0 to below `limit`, which are stored as integers."""

    def declare_bounds(self, lowest: str, highest: str) -> Parameter:
        """Two tensors of no dimensions, which may be infinite, as a finite vector."""

    def open(self) -> str:
        """Makes the declared parameters readable, and returns the checkpoint's dtype."""


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints differ in what they call their tensors."""

    optional_prefix: str
    buffers: str  # matches saved tensors that the model does not need, such as causal masks
    renames: tuple[tuple[str, str], ...] = ()  # patterns in stored names, and their replacements
    respellings: tuple[tuple[str, str], ...] = ()  # the reverse: how a config may name a layer
    unused_layers: Callable[[Config], range] = lambda config: range(0)  # stored, but never run
    unused_tensors: Callable[[Config], list[str]] = lambda config: []  # patterns, likewise
    stacking: Stacking = field(default_factory=Stacking)  # of experts that share a tensor
    wanted: str = "$^"  # matches tensors that are read whatever the above say

    def renamed(self, name: str) -> str:
        return _substituted(name, self.renames)

    def spellings(self, layer: str) -> set[str]:
        return {layer, _substituted(layer, self.respellings)}


def _substituted(name: str, rules: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


class StoredTensors:
    def __init__(self, source: Source, naming: Naming) -> None:
        self._source = source
        self._naming = naming
        self._shapes: dict[str, list[int]] = {}  # as declared, in stored order
        self._twins: dict[str, str] = {}
        self._ids: set[str] = set()
        self._stored: dict[str, RawTensor] = {}  # by declared name
        self._whole = lru_cache(2)(RawTensor.read)  # gate and up are read in turns
        self._reading = threading.Lock()

    def declare(
        self, name: str, dims: Sequence[int], *, transposed: bool = False, twin: str | None = None
    ) -> Parameter:
        self._shapes[name] = list(reversed(dims) if transposed else dims)
        if twin is not None:
            self._twins[name] = twin

        def read_rows(start: int, stop: int) -> Floats:
            stored = self._stored[name].transposed() if transposed else self._stored[name]
            if stored.is_transposed:
                with self._reading:
                    whole = self._whole(stored)
                floats = whole[start:stop].astype(np.float32)
            else:
                floats = stored.read(np.s_[start:stop], np.float32)
            if not np.isfinite(floats).all():
                raise BuildError(f"the checkpoint's {name} holds NaN or infinite values")
            return floats

        return Parameter(name, dims, read_rows)

    def declare_ids(self, name: str, dims: Sequence[int], limit: int) -> Parameter:
        self._shapes[name] = list(dims)
        self._ids.add(name)

        def read_rows(start: int, stop: int) -> Floats:
            ids = self._stored[name].read(np.s_[start:stop])
            if ids.min() < 0 or ids.max() >= limit:
                raise BuildError(
                    f"the checkpoint's {name} holds ids that are not from 0 to {limit - 1}"
                )
            return ids.astype(np.float32)

        return Parameter(name, dims, read_rows)

    def declare_bounds(self, lowest: str, highest: str) -> Parameter:
        self._shapes |= {lowest: [], highest: []}

        def read_rows(start: int, stop: int) -> Floats:
            bounds = np.stack([self._stored[n].read(dtype=np.float32) for n in (lowest, highest)])
            if not bounds[0] <= bounds[1]:
                raise BuildError(f"the checkpoint's {lowest} is not below its {highest}")
            return np.asarray(np.nan_to_num(bounds[start:stop]), np.float32)

        return Parameter(lowest, (2,), read_rows)

    def open(self) -> str:
        for path in self._source.weight_files():
            self._add(raw_tensors(path))
        for name, twin in self._twins.items():
            self._merge_twin(name, twin)
        self._check_against_declarations()
        sizes: Counter[str] = Counter()
        for name, shape in self._shapes.items():
            if name not in self._ids:
                sizes[_DTYPES[self._stored[name].dtype]] += math.prod(shape)
        return sizes.most_common(1)[0][0]

    def _add(self, file: dict[str, RawTensor]) -> None:
        unused = self._naming.unused_layers(self._source.config)
        patterns = [self._naming.buffers, *(rf"\blayers\.{layer}\." for layer in unused)]
        patterns += self._naming.unused_tensors(self._source.config)
        for stored_name, stored in file.items():
            if re.search("|".join(patterns), stored_name) and not re.search(
                self._naming.wanted, stored_name
            ):
                continue
            renamed, stacking = self._naming.renamed(stored_name), self._naming.stacking
            parts = unstacked(renamed, stored, stacking)
            misfits = (self._shapes.get(name) != [*part.shape] for name, part in parts.items())
            if stacking.may_be_transposed and any(misfits):
                parts = unstacked(renamed, stored, Stacking(transposed=True))
            for bare, part in parts.items():
                prefixed = self._naming.optional_prefix + bare
                name = prefixed if prefixed in self._shapes else bare
                if name in self._stored:
                    raise BuildError(f"the checkpoint stores {name} twice")
                self._stored[name] = part

    def _merge_twin(self, name: str, twin: str) -> None:
        """A tied tensor may be stored under either name, or under both."""
        second = self._stored.pop(twin, None)
        if second is None:
            return
        first = self._stored.setdefault(name, second)
        if first is not second and not _are_equal(first, second):
            raise UntiedError(
                f"config.json ties {twin} to {name}, but the checkpoint stores different values "
                "for them"
            )

    def _check_against_declarations(self) -> None:
        found: dict[str, list[str]] = {
            "missing weights": [name for name in self._shapes if name not in self._stored],
            "unexpected tensors": [name for name in self._stored if name not in self._shapes],
            "wrong shapes": [],
            "ids that are not int32 or int64": [],
            "types other than float32, float16 and bfloat16": [],
        }
        *_, wrong_shapes, wrong_ids, wrong_types = found.values()
        for name, shape in self._shapes.items():
            if (stored := self._stored.get(name)) is None:
                continue
            if list(stored.shape) != shape:
                wrong_shapes.append(f"{name} is {list(stored.shape)}, not {shape}")
            types, wrong = (_ID_TYPES, wrong_ids) if name in self._ids else (_DTYPES, wrong_types)
            if stored.dtype not in types:
                wrong.append(f"{name} is {stored.dtype}")
        problems = [f"{kind}: {listing(items)}" for kind, items in found.items() if items]
        if problems:
            raise BuildError(
                f"{self._source.model} does not match its config.json; {'; '.join(problems)}"
            )


def _are_equal(first: RawTensor, second: RawTensor) -> bool:
    if first.shape != second.shape or not first.shape or not first.is_readable:
        return False
    if not {first.dtype, second.dtype} <= _DTYPES.keys():
        return False
    starts = range(0, first.shape[0], _ROWS_PER_COMPARISON)
    spans = (slice(start, start + _ROWS_PER_COMPARISON) for start in starts)
    return all(
        np.array_equal(first.read(span, np.float32), second.read(span, np.float32), True)
        for span in spans
    )


class RandomTensors:
    """Parameters, fixed by their names, under which each layer keeps its input's magnitude."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def declare(
        self, name: str, dims: Sequence[int], *, transposed: bool = False, twin: str | None = None
    ) -> Parameter:
        is_norm_scale = len(dims) == 1 and not name.endswith("bias")
        mean = 1.0 if is_norm_scale else 0.0
        deviation = 0.05 if len(dims) == 1 else dims[1] ** -0.5

        def read_rows(start: int, stop: int) -> Floats:
            generator = np.random.default_rng([zlib.crc32(name.encode()), start])
            noise = generator.standard_normal((stop - start, *dims[1:]), dtype=np.float32)
            return (mean + deviation * noise).astype(np.float32)

        return Parameter(name, dims, read_rows)

    def declare_ids(self, name: str, dims: Sequence[int], limit: int) -> Parameter:
        def read_rows(start: int, stop: int) -> Floats:
            generator = np.random.default_rng([zlib.crc32(name.encode()), start])
            return generator.integers(limit, size=(stop - start, *dims[1:])).astype(np.float32)

        return Parameter(name, dims, read_rows)

    def declare_bounds(self, lowest: str, highest: str) -> Parameter:
        return from_array(lowest, np.array([-4, 4], np.float32))

    def open(self) -> str:
        name = "dtype" if self._config.get("dtype") else "torch_dtype"
        return self._config.choice(name, _DTYPES.values(), "float32")
