"""A folder of a model's files: a local one, or a hub repository whose files come when asked for."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trtstack_builder.errors import BuildError, listing


@dataclass(frozen=True)
class Folder:
    name: str  # a hub name or an absolute path
    path: Path
    commit: str | None = None  # of a hub repository
    # All that a hub repository holds. None where that is not known, as in some caches when offline.
    hub_files: tuple[str, ...] | None = None

    def has(self, name: str) -> bool:
        # A link that leads nowhere counts, so that reading it fails.
        path = self.path / name
        return path.exists() or path.is_symlink() or name in (self.hub_files or ())

    def names(self, pattern: str) -> list[str]:
        """`*` stays within one folder. Hidden files, such as macOS leaves, do not match."""
        depth = pattern.count("/")
        listed = (n for n in self.hub_files or () if n.count("/") == depth)
        found = glob.glob(pattern, root_dir=self.path)  # noqa: PTH207
        return sorted({*found, *(name for name in listed if fnmatchcase(name, pattern))})

    def find(self, name: str) -> Path | None:
        """A small file, fetched if need be."""
        return self.fetch([name], quiet=True)[0] if self.has(name) else None

    def fetch(self, names: Sequence[str], *, quiet: bool = False) -> list[Path]:
        missing = [name for name in names if name in (self.hub_files or ())]
        if missing := [name for name in missing if not (self.path / name).is_file()]:
            with _hub_errors(f"{listing(missing, 3)} of {self.name}", self.commit):
                _download(self.name, self.commit, missing, quiet=quiet)
        return [self.path / name for name in names]

    def may_lack(self, name: str) -> bool:
        """Whether the hub may have a file that its cache lacks."""
        if self.commit is None or self.hub_files is not None or self.has(name):
            return False
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, name, revision=self.commit) is None

    def insist_on(self, *names: str) -> None:
        """Raises the hub's error for a file that may only be missing from its cache."""
        for name in filter(self.may_lack, names):
            from huggingface_hub import errors, hf_hub_download

            with _hub_errors(f"{name} of {self.name}", self.commit):
                try:
                    hf_hub_download(self.name, name, revision=self.commit)
                except errors.RemoteEntryNotFoundError:
                    continue


def open_folder(name: str | Path, revision: str | None) -> Folder:
    """`name` is a path, or else the name of a repository on the hub."""
    path = Path(name).expanduser()
    if path.exists():
        if revision is not None:
            raise BuildError(f"--revision applies to hub models, but {name} is a local path")
        return Folder(str(path.resolve()), path if path.is_dir() else path.parent)
    if isinstance(name, Path) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise BuildError(f"{name} does not exist")
    from huggingface_hub import errors, get_cached_repo_tree  # slow to import

    with _hub_errors(name, revision):
        snapshot = _download(name, revision, ["config.json", "tokenizer_config.json"], quiet=True)
    try:
        files = tuple(file.path for file in get_cached_repo_tree(name, revision=snapshot.name))
    except errors.CachedRepoTreeNotFoundError:
        files = None
    return Folder(name, snapshot, snapshot.name, files)


def _download(model: str, revision: str | None, names: Sequence[str], *, quiet: bool) -> Path:
    """Fetches those of the files that the model has, and returns their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    patterns, bars = list(map(glob.escape, names)), Silent if quiet else None
    return Path(
        snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=bars)
    )


@contextmanager
def _hub_errors(wanted: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.GatedRepoError:
        problem = "it is gated; accept its licence on the hub, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"it has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "no such folder, and no such model on the hub (if private, run `hf auth login`)"
    except Exception as error:  # the hub's HTTP client, and so its errors, vary with its version
        problem = "it is not on this disk, and the download failed: " + " ".join(str(error).split())
    raise BuildError(f"cannot fetch {wanted}: {problem}")
