"""A checkpoint's parameters, with a PEFT adapter merged into them as they are read."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from trtstack_builder.checkpoint.tensors import Naming, Tensors
from trtstack_builder.errors import BuildError
from trtstack_builder.graph.parameter import Floats, Parameter, RowReader
from trtstack_machine import peft

_OF_THE_VOCABULARY = re.compile(r"lora_embedding_|\b(lm_head|embed_tokens|embeddings|wte)\.")
_CHUNK_ROWS = 1024


@contextmanager
def _as_build_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except peft.AdapterError as error:
        raise BuildError(f"the adapter {folder} cannot be merged: {error}") from None


class MergedTensors:
    def __init__(self, base: Tensors, folder: Path, naming: Naming) -> None:
        self._base, self._folder, self._naming = base, folder, naming
        self._readers: dict[str, RowReader] = {}  # of the base
        self._shapes: dict[str, Sequence[int]] = {}
        self._transposed: set[str] = set()
        self._tied: dict[str, str] = {}  # a head's name, and its table's
        self._adapter = peft.Adapter()
        self._recent = lru_cache(4)(self._change)  # fused matrices are read in turns
        self._reading = threading.Lock()
        with _as_build_errors(folder):
            # An adapter changes a tied embedding and head each in its own way.
            self.unties_head = any(map(_OF_THE_VOCABULARY.search, peft.list_tensors(folder)))

    def declare(
        self, name: str, dims: Sequence[int], *, transposed: bool = False, twin: str | None = None
    ) -> Parameter:
        self._shapes[name] = dims
        if name not in self._tied:
            declared = self._base.declare(name, dims, transposed=transposed, twin=twin)
            self._readers[name] = declared.read_rows
        self._tied |= {} if twin is None else {twin: name}
        self._transposed |= {name} if transposed else set()

        def read_rows(start: int, stop: int) -> Floats:
            with _as_build_errors(self._folder):
                return self._merged(name, start, stop)

        return Parameter(name, dims, read_rows)

    def declare_ids(self, name: str, dims: Sequence[int], limit: int) -> Parameter:
        return self._base.declare_ids(name, dims, limit)

    def declare_bounds(self, lowest: str, highest: str) -> Parameter:
        return self._base.declare_bounds(lowest, highest)

    def check(self, *, pools: bool) -> None:
        """Once all is declared. It needs none of the base's weights.

        What a model that `pools` leaves out, such as BERT's pooler, plays no part in its answers.
        """
        naming = self._naming
        base = peft.Base(
            self._shapes,
            naming.optional_prefix,
            naming.renames,
            naming.stacking.interleaved,
            naming.stacking.transposed,
        )
        with _as_build_errors(self._folder):
            self._adapter = peft.read_adapter(self._folder, base, naming.buffers if pools else None)
            for name, stored in (self._adapter.copied | self._adapter.trained).items():
                shape = list(stored.shape[::-1] if name in self._transposed else stored.shape)
                if name not in self._shapes or shape != list(self._shapes[name]):
                    raise peft.AdapterError(f"the base has no {stored.name} of {shape}")

    def open(self) -> str:
        return self._base.open()

    def _merged(self, name: str, start: int, stop: int) -> Floats:
        rows = self._whole(name, start, stop)
        if name not in self._adapter.changes:
            return rows
        with self._reading:
            change = self._recent(name)
        rows = rows + change.b[start:stop] @ change.a
        if change.gains is not None:
            return rows * change.gains
        if change.lengths is not None:
            rows *= (change.lengths[start:stop] / np.linalg.norm(rows, axis=1))[:, None]
        return rows

    def _whole(self, name: str, start: int, stop: int) -> Floats:
        table, copied = self._tied.get(name, name), self._adapter.copied
        if stored := self._adapter.trained.get(name) or copied.get(name) or copied.get(table):
            is_transposed = name in self._transposed
            return stored.read().T[start:stop] if is_transposed else stored.read(start, stop)
        return self._readers[table](start, stop)

    def _change(self, name: str) -> peft.Change:
        """A table's lengths are its columns', which no chunk of rows can tell."""
        change = self._adapter.changes[name]()
        if change.lengths is None or not change.is_table:
            return change
        squares, rows = np.zeros_like(change.lengths), len(change.b)
        for start in range(0, rows, _CHUNK_ROWS):
            stop = min(start + _CHUNK_ROWS, rows)
            merged = self._whole(name, start, stop) + change.b[start:stop] @ change.a
            squares += np.square(merged).sum(axis=0)
        gains = (change.lengths / np.sqrt(squares)).astype(np.float32)
        return peft.Change(change.a, change.b, gains=gains)
