"""Reads the small files that a folder may have, and remembers which it read."""

from pathlib import Path

from trtstack_builder.checkpoint.config import Config, read_json
from trtstack_builder.checkpoint.folder import Folder
from trtstack_builder.errors import BuildError


class SmallFiles:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.read: list[Path] = []

    def path(self, name: str) -> Path | None:
        if (path := self.folder.find(name)) is not None:
            self.read.append(path)
        return path

    def json(self, name: str) -> Config:
        """A file that is not there has no fields."""
        path = self.path(name)
        return Config({} if path is None else read_json(path), file=name)

    def text(self, name: str) -> str | None:
        path = self.path(name)
        try:
            return None if path is None else path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise BuildError(f"{path} is not UTF-8 text: {error}") from None
