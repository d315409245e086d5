"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import glob
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from trtstack_builder.checkpoint.config import read_json
from trtstack_builder.errors import BuildError, listing

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _INDEX,
]
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Source:
    """A checkpoint whose small files are on disk. Its weights are fetched only when asked for."""

    model: str  # a hub name or an absolute path
    config_path: Path
    commit: str | None = None  # of a hub model

    @property
    def folder(self) -> Path:
        return self.config_path.parent

    def weight_files(self) -> list[Path]:
        sharded = (self.folder / _INDEX).exists() and not (self.folder / _WEIGHTS).exists()
        names = _shard_names(self.folder / _INDEX) if sharded else [_WEIGHTS]
        if self.commit is not None and not all((self.folder / name).is_file() for name in names):
            _download(self.model, self.commit, [glob.escape(name) for name in names])
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and sharded:
            raise BuildError(f"{self.model} is incomplete: it lacks {listing(missing)}")
        if missing:
            raise BuildError(self._explain_no_weights())
        return [self.folder / name for name in names]

    def _explain_no_weights(self) -> str:
        problem = f"{self.model} has neither {_WEIGHTS} nor {_INDEX}"
        pickles = sorted(p.name for p in self.folder.iterdir() if p.suffix in _PICKLE_SUFFIXES)
        if not pickles and self.commit is None:
            return f"{problem}; --random-weights builds from config.json alone"
        return (
            f"{problem}. Pickled weights ({listing(pickles) or 'such as pytorch_model.bin'}) are "
            "never loaded, because they can run code: convert them to safetensors"
        )


def locate(model: str | Path, revision: str | None) -> Source:
    """`model` is a folder, a config file in one, or else the name of a model on the hub."""
    path = Path(model).expanduser()
    if not str(model):
        raise BuildError("the model's name is empty")
    if path.exists():
        if revision is not None:
            raise BuildError(f"--revision applies to hub models, but {model} is a local path")
        if path.is_file() and path.suffix.lower() != ".json":
            raise BuildError(f"{model} is a file: give the checkpoint's folder")
        source = Source(str(path.resolve()), path / "config.json" if path.is_dir() else path)
    elif isinstance(model, Path) or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise BuildError(f"{model} does not exist")
    else:
        snapshot = _download(model, revision, _DESCRIPTION_FILES, quiet=True)
        source = Source(model, snapshot / "config.json", commit=snapshot.name)
    if not source.config_path.is_file():
        raise BuildError(f"{model} is not a checkpoint: it has no config.json")
    return source


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BuildError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.endswith(".safetensors"):
            raise BuildError(f"{index} lists {name!r}, which is not a safetensors file")
        # By name alone: the hub's cache links every file to a blob outside the snapshot.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise BuildError(f"{index} lists {name!r}, which lies outside the checkpoint")
    return sorted(set(weight_map.values()))


def _download(
    model: str, revision: str | None, patterns: list[str], *, quiet: bool = False
) -> Path:
    """Fetches the model's files that match a pattern, and returns their folder."""
    from huggingface_hub import errors, snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    bars = Silent if quiet else None
    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=patterns, tqdm_class=bars)
        )
    except errors.GatedRepoError:
        problem = "it is gated; accept its licence on the hub, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"it has no revision {revision}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "no such folder, and no such model on the hub (if private, run `hf auth login`)"
    except Exception as error:  # the hub's HTTP client, and so its errors, vary with its version
        problem = "it is not a folder, and the download failed: " + " ".join(str(error).split())
    raise BuildError(f"cannot fetch {model}: {problem}")
