"""Finds a checkpoint's config and weights, in the order in which transformers looks for them."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trtstack_builder.checkpoint.config import Config, read_json
from trtstack_builder.checkpoint.folder import Folder, open_folder
from trtstack_builder.errors import BuildError, Notify, listing

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER, _ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")


@dataclass(frozen=True)
class Source:
    """A checkpoint whose config has been read. Its other files are fetched when asked for."""

    files: Folder
    config_path: Path
    config: Config
    tokenizer_files: Folder  # `files` itself, unless the user named another

    @property
    def model(self) -> str:
        return self.files.name

    @property
    def commit(self) -> str | None:
        return self.files.commit

    @property
    def folder(self) -> Path:
        return self.files.path

    def weight_files(self) -> list[Path]:
        names = self._entry_names()
        if names[0].endswith(".json"):
            names = _shard_names(self.files.fetch(names, quiet=True)[0])
        self.files.insist_on(*names)
        if missing := [name for name in names if not self.files.has(name)]:
            raise BuildError(f"{self.model} is incomplete: it lacks {listing(missing)}")
        return self.files.fetch(names)

    def note_adapter(self, notify: Notify) -> None:
        """transformers applies one if peft is installed, and vLLM never does."""
        if self.files.has(_ADAPTER_CONFIG):
            notify(
                f"the adapter of {_ADAPTER_CONFIG} is not applied: merge it first, if it should be"
            )

    def _entry_names(self) -> list[str]:
        """An index, or the weights themselves."""
        if (named := self.config.get("transformers_weights")) is not None:
            _check_name(named, "config.json", (".safetensors", ".safetensors.index.json"))
            return [named]
        for name in (_WEIGHTS, _INDEX):
            if self.files.has(name):
                return [name]
        # AutoGPTQ, for one, names the file after its settings.
        others = self.files.names("*.safetensors.index.json") or self.files.names("*.safetensors")
        others = [name for name in others if name != _ADAPTER]
        if len({re.sub(r"-\d+-of-", "", name) for name in others}) == 1:
            return others
        raise self._no_weights(others)

    def _no_weights(self, others: list[str]) -> BuildError:
        self.files.insist_on(_WEIGHTS, _INDEX)
        problem = f"{self.model} has neither {_WEIGHTS} nor {_INDEX}"
        if others:
            return BuildError(f"{problem}, but {listing(others)}: keep the one to build")
        if pickles := [name for pattern in _PICKLES for name in self.files.names(pattern)]:
            return BuildError(
                f"{problem}. Pickled weights ({listing(pickles)}) are never loaded, because they "
                "can run code: convert them to safetensors"
            )
        return BuildError(f"{problem}; --random-weights builds from config.json alone")


def locate(model: str | Path, revision: str | None, tokenizer: str | None = None) -> Source:
    """`model` is a folder, a config file in one, or else the name of a model on the hub."""
    if not str(model):
        raise BuildError("the model's name is empty")
    files, path = open_folder(model, revision), Path(model).expanduser()
    if not path.is_file():
        files.insist_on("config.json")
        path = files.path / "config.json"
    elif path.suffix.lower() != ".json":
        raise BuildError(f"{model} is a file: give the checkpoint's folder")
    if not path.is_file() and files.has(_ADAPTER_CONFIG):
        raise BuildError(f"{model} is an adapter: merge it into its base model, and build that")
    if not path.is_file():
        raise BuildError(f"{model} is not a checkpoint: it has no config.json")
    config = Config(read_json(path))
    config.refuse_unless(configuration_files=[])
    if tokenizer is not None and Path(tokenizer).expanduser().is_file():
        raise BuildError(f"--tokenizer {tokenizer} is a file: give its folder")
    return Source(files, path, config, open_folder(tokenizer, None) if tokenizer else files)


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BuildError(f"{index} has no weight_map")
    for name in weight_map.values():
        _check_name(name, index, (".safetensors",))
    return sorted(set(weight_map.values()))


def _check_name(name: object, listed_in: str | Path, endings: tuple[str, ...]) -> None:
    if not isinstance(name, str) or not name.endswith(endings) or "\0" in name:
        raise BuildError(f"{listed_in} lists {name!r}, which is not a safetensors file")
    # By name alone: the hub's cache links every file to a blob outside the snapshot.
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise BuildError(f"{listed_in} lists {name!r}, which lies outside the checkpoint")
