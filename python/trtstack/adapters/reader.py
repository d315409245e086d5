"""What an executor holds for its adapters. NumPy and the engine's record wait for the first one."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtstack.engine.held_files import HeldFiles

if TYPE_CHECKING:
    from trtstack.adapters.fitting import AdaptedMatrix, Fitter

_FILES = ("adapter_config.json", "adapter_model.safetensors")
_FOLDER = b"folder:"


def folder_task(path: str | os.PathLike[str]) -> bytes:
    """Names a folder's present contents to the executor, which hands it back to `load`."""
    folder, stamp = Path(path).expanduser().absolute(), []
    with suppress(OSError, ValueError):  # `load` will say what is wrong
        for file in ((folder / name).stat() for name in _FILES):
            stamp.append((file.st_ino, file.st_size, file.st_ctime_ns))
    return b"%s%a:%s" % (_FOLDER, stamp, os.fsencode(folder))


class AdapterReader:
    """Any threads may use it. Its ValueErrors say why an adapter is refused."""

    def __init__(self, engine: Path) -> None:
        self._files = HeldFiles(engine)

    def load(self, task: bytes) -> list["AdaptedMatrix"]:
        if not task.startswith(_FOLDER):
            raise ValueError(
                f"LoRA task {task.decode()} not found in cache: send its weights with the request"
            )
        with _naming(folder := Path(os.fsdecode(task.split(b":", 2)[2]))):
            return self._fitter.fit_folder(folder)

    def check(self, folder: Path) -> None:
        """Makes the checks that need none of its numbers."""
        with _naming(folder):
            self._fitter.open_folder(folder)

    def from_tensors(self, task: int, weights: Any, config: Any) -> list["AdaptedMatrix"]:
        from trtstack.adapters.tensors import changes_of

        with _naming(f"of LoRA task {task}"):
            return self._fitter.fit(changes_of(weights, config, self._fitter.record.base).items())

    @functools.cached_property
    def _fitter(self) -> "Fitter":
        from trtstack.adapters.fitting import Fitter

        return Fitter(self._files)


@contextmanager
def _naming(adapter: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"the adapter {adapter} cannot be applied: {error}") from None
