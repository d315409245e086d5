"""Carries an adapter's changes to where the builder fused, scaled and split their matrices."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trtstack.adapters.lineage import check_base
from trtstack.adapters.record import Indices, Matrix, Place, Record
from trtstack.engine.held_files import HeldFiles
from trtstack_machine import peft
from trtstack_machine.peft import AdapterError, Change, Floats

_MERGE_IT = "merge it with `trtstack build ADAPTER`"
_CHUNK_ROWS = 1024
_MOST_ROUNDING = 0.1  # of a row of an embedding or a head, in any format


@dataclass(frozen=True)
class AdapterPart:
    outputs: Indices
    a: Floats
    b: Floats


@dataclass
class AdaptedMatrix:
    """As in cpp/include/trtstack/adapter.h."""

    plan: int
    operation: int
    matrix: int
    parts: list[AdapterPart] = field(default_factory=list)
    gains: Floats | None = None


class Fitter:
    def __init__(self, files: HeldFiles) -> None:
        self.record = Record(files)

    def open_folder(self, folder: Path) -> peft.Adapter:
        record = self.record
        check_base(peft.read_config(folder), record.config)
        for name in peft.list_tensors(folder):
            module = name.partition(".lora_")[0]
            if record.unadaptable.find(f"{module}.weight"):
                raise AdapterError(f"{module} is not supported at run time: {_MERGE_IT}")
        adapter = peft.read_adapter(folder, record.base)
        for stored in adapter.trained.values():
            raise AdapterError(f"it holds all of {stored.name}, not a low-rank change: {_MERGE_IT}")
        for name, stored in adapter.copied.items():
            if list(stored.shape) != (shape := record.base.shapes[name]):
                raise AdapterError(
                    f"it is for another base: its {stored.name} is {list(stored.shape)}, and the "
                    f"model's is {shape}"
                )
        return adapter

    def fit_folder(self, folder: Path) -> list[AdaptedMatrix]:
        adapter = self.open_folder(folder)
        for name, stored in adapter.copied.items():
            self._check_copy(name, stored)
        return self.fit((name, read()) for name, read in adapter.changes.items())

    def fit(self, changes: Iterable[tuple[str, Change]]) -> list[AdaptedMatrix]:
        fitted: dict[Matrix, AdaptedMatrix] = {}
        for name, change in sorted(changes, key=lambda each: each[0]):  # one order, one key for KV
            places = self.record.places.get(name, [])
            if any(place.matrix.is_table != change.is_table for place in places):
                raise AdapterError(f"it takes {name} for another kind of layer than it is")
            gains = change.gains if change.lengths is None else _gains(change, places)
            for place in places:
                matrix, entry = place.matrix, place.matrix.entry
                new = AdaptedMatrix(matrix.rank, entry["operation"], entry["matrix"])
                _add(fitted.setdefault(matrix, new), place, change, gains)
        return list(fitted.values())

    def _check_copy(self, name: str, stored: peft.Stored) -> None:
        """PEFT saves the embeddings that it adapts, and would load them over the base's."""
        for place in self.record.places.get(name, []):
            for rows, held in _chunks(place):
                first = int(rows.min())
                saved = stored.read(first, int(rows.max()) + 1)[rows - first]
                saved = saved[:, place.matrix.columns]
                apart, sizes = (np.linalg.norm(each, axis=1) for each in (saved - held, saved))
                if (apart > _MOST_ROUNDING * (sizes + 0.01 * sizes.mean())).any():
                    raise AdapterError(f"its {stored.name} is not the model's: {_MERGE_IT}")


def _add(fitted: AdaptedMatrix, place: Place, change: Change, gains: Floats | None) -> None:
    matrix, source, own = place.matrix, place.source, place.own
    a = np.ascontiguousarray(change.a[:, matrix.columns] * matrix.factors("column"))
    b = np.ascontiguousarray(change.b[source] * matrix.factors("row")[own, None])
    if matrix.is_table:  # whose rows are its inputs
        by_token = np.zeros((len(a), matrix.weight["rows"]), np.float32)
        by_token[:, own] = b.T
        fitted.parts.append(
            AdapterPart(np.arange(a.shape[1], dtype=np.int32), by_token, a.T.copy())
        )
        fitted.gains = gains
        return
    fitted.parts.append(AdapterPart(own, a, b))
    if gains is not None:
        if fitted.gains is None:
            fitted.gains = np.ones(matrix.weight["rows"], np.float32)
        fitted.gains[own] = gains[source]


def _chunks(place: Place) -> Iterator[tuple[Indices, Floats]]:
    """Which rows of the source, and what the engine holds of them."""
    source, own = place.source, place.own
    for start in range(0, len(own), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        yield source[chunk], place.matrix.source_rows(own[chunk])


def _gains(change: Change, places: list[Place]) -> Floats:
    """DoRA's, by the weights as rounded. Ranks may hold the same rows, or parts of each."""
    assert change.lengths is not None
    parts: dict[int, Floats] = {}  # of the squared lengths, by where they start
    for place in places:
        columns = np.arange(change.a.shape[1])[place.matrix.columns]
        start = int((place.source if change.is_table else columns)[0])
        if change.is_table or start not in parts:
            parts[start] = np.zeros_like(change.lengths)
        a = change.a[:, columns]
        for rows, held in _chunks(place):
            held += change.b[rows] @ a
            if change.is_table:
                parts[start] += np.einsum("rc,rc->c", held, held)
            else:
                parts[start][rows] = np.einsum("rc,rc->r", held, held)
    lengths = np.sqrt(np.sum(list(parts.values()), axis=0))
    gains = np.zeros_like(change.lengths)
    np.divide(change.lengths, lengths, out=gains, where=lengths > 0)
    return gains
