"""An engine's record of where each of its checkpoint's matrices went."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtstack.adapters.unpacking import unpack_rows
from trtstack.engine.held_files import HeldFiles
from trtstack_machine.peft import AdapterError, Base, Floats

Indices = NDArray[np.int32]
_NAMING = ("optional_prefix", "renames", "interleaved", "transposed")


@dataclass(frozen=True, eq=False)
class Matrix:
    """One of a rank's. It holds its sources' numbers times the factors of its rows and columns."""

    files: HeldFiles
    rank: int
    entry: dict[str, Any]
    weight: dict[str, Any]
    is_table: bool

    def indices(self, stored: Any) -> Indices:
        if isinstance(stored, list):
            return np.arange(stored[0], stored[1], stored[2], dtype=np.int32)
        return np.frombuffer(self._read(stored["offset"], stored["size"]), np.int32)

    @property
    def columns(self) -> Indices | slice:
        """Those of its sources that it holds."""
        return self.indices(self.entry["columns"]) if "columns" in self.entry else slice(None)

    def factors(self, axis: str) -> Floats:
        if (stored := self.entry.get(f"{axis}_factors")) is None:
            return np.ones(self.weight[f"{axis}s"], np.float32)
        return np.frombuffer(self._read(stored["offset"], stored["size"]), np.float32)

    def source_rows(self, rows: Indices) -> Floats:
        """Some of its rows, which are close together, with the factors taken out."""
        first = int(rows.min())
        held = unpack_rows(self.weight, self._read, first, int(rows.max()) + 1)[rows - first]
        held /= self.factors("row")[rows, None]
        held /= self.factors("column")
        return held

    def _read(self, offset: int, size: int) -> bytes:
        return self.files.read_data(self.rank, offset, size)


@dataclass(frozen=True)
class Place:
    """Rows `source` of a checkpoint's matrix are rows `own` of an engine's."""

    matrix: Matrix
    stored: dict[str, Any]

    @property
    def source(self) -> Indices:
        return self.matrix.indices(self.stored["from"])

    @property
    def own(self) -> Indices:
        return self.matrix.indices(self.stored["to"])


class Record:
    def __init__(self, files: HeldFiles) -> None:
        self.config = files.config()
        self.places: dict[str, list[Place]] = {}  # by the checkpoint's names
        self._unadaptable: set[str] = set()
        self._shapes: dict[str, list[int]] = {}
        if self.config["target"] == "tensorrt":
            raise AdapterError(
                "the tensorrt target takes no adapters: build with --target cuda, or merge it with "
                "`trtstack build ADAPTER`"
            )
        for rank in range(self.config["pretrained_config"].get("mapping", {}).get("world_size", 1)):
            self._add_rank(files, rank)

    @functools.cached_property
    def base(self) -> Base:
        return Base(self._shapes, *self._naming)

    @functools.cached_property
    def unadaptable(self) -> Base:
        """The matrices that the engine holds in no form that an adapter can change."""
        return Base(dict.fromkeys(self._unadaptable, ()), *self._naming)

    def _add_rank(self, files: HeldFiles, rank: int) -> None:
        plan = files.plan(rank)
        if (stored := plan.get("sources")) is None:
            raise AdapterError(
                "the engine is older than adapters: rebuild it with `trtstack build`"
            )
        record = json.loads(files.read_data(rank, stored["offset"], stored["size"]))
        self._naming = [record[key] for key in _NAMING]
        self._shapes |= record["shapes"]
        self._unadaptable.update(record["unadaptable"])
        for entry in record["matrices"]:
            is_table = plan["operations"][entry["operation"]]["op"] == "embedding"
            matrix = Matrix(files, rank, entry, plan["weights"][entry["weight"]], is_table)
            for rows in entry["rows"]:
                self.places.setdefault(rows["source"], []).append(Place(matrix, rows))
