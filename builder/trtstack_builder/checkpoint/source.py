"""Finds a checkpoint's config and weights, in the order in which transformers looks for them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from trtstack_builder.checkpoint.config import Config, read_json
from trtstack_builder.checkpoint.folder import Folder, open_folder
from trtstack_builder.errors import BuildError, Notify, listing
from trtstack_machine import peft

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")


@dataclass(frozen=True)
class Source:
    """A checkpoint whose config has been read. Its other files are fetched when asked for."""

    files: Folder
    config_path: Path
    config: Config
    tokenizer_files: Folder  # `files` itself, unless the user named another
    adapter: Folder | None = None  # to be merged. It is then the model, and `files` its base.

    @property
    def model(self) -> str:
        return (self.adapter or self.files).name

    @property
    def commit(self) -> str | None:
        return (self.adapter or self.files).commit

    @property
    def folder(self) -> Path:
        return (self.adapter or self.files).path

    def folder_with(self, *names: str) -> Folder:
        """Settings that were saved with an adapter are those that it was trained with."""
        return self.adapter if self.adapter and any(map(self.adapter.has, names)) else self.files

    def all_weight_files(self) -> list[Path]:
        return self.weight_files() + (self.adapter.fetch([peft.WEIGHTS]) if self.adapter else [])

    def weight_files(self) -> list[Path]:
        names = self._entry_names()
        if names[0].endswith(".json"):
            names = _shard_names(self.files.fetch(names, quiet=True)[0])
        self.files.insist_on(*names)
        if missing := [name for name in names if not self.files.has(name)]:
            raise BuildError(f"{self.files.name} is incomplete: it lacks {listing(missing)}")
        return self.files.fetch(names)

    def note_adapter(self, notify: Notify) -> None:
        """transformers applies one if peft is installed, and vLLM never does."""
        if self.files.has(peft.CONFIG):
            notify(
                f"the adapter of {peft.CONFIG} is not applied: build it from a folder of its own"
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
        others = [name for name in others if name != peft.WEIGHTS]
        if len({re.sub(r"-\d+-of-", "", name) for name in others}) == 1:
            return others
        raise self._no_weights(others)

    def _no_weights(self, others: list[str]) -> BuildError:
        self.files.insist_on(_WEIGHTS, _INDEX)
        problem = f"{self.files.name} has neither {_WEIGHTS} nor {_INDEX}"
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
    if not path.is_file() and _is_adapter(files):
        return _locate_base(files, tokenizer)
    if not path.is_file():
        files.insist_on("config.json")
        path = files.path / "config.json"
    elif path.suffix.lower() != ".json":
        raise BuildError(f"{model} is a file: give the checkpoint's folder")
    if not path.is_file():
        raise BuildError(f"{model} is not a checkpoint: it has no config.json")
    config = Config(read_json(path))
    config.refuse_unless(configuration_files=[])
    if tokenizer is not None and Path(tokenizer).expanduser().is_file():
        raise BuildError(f"--tokenizer {tokenizer} is a file: give its folder")
    return Source(files, path, config, open_folder(tokenizer, None) if tokenizer else files)


def _is_adapter(files: Folder) -> bool:
    """Some trainers save the base's config beside one."""
    is_alone = not files.has("config.json") or files.names("*.safetensors") == [peft.WEIGHTS]
    return files.has(peft.CONFIG) and is_alone


def _locate_base(adapter: Folder, tokenizer: str | None) -> Source:
    """A tokenizer that was saved with the adapter is the one that it was trained with."""
    adapter.fetch([peft.CONFIG, peft.WEIGHTS], quiet=True)
    try:
        config = peft.read_config(adapter.path)
        if not (name := config.get("base_model_name_or_path")) or not isinstance(name, str):
            raise BuildError("it names no base")
        revision = None if Path(name).exists() else config.get("revision")
        if _is_adapter(open_folder(name, revision)):
            raise BuildError(f"its base, {name}, is an adapter too")
        base = locate(name, revision, tokenizer)
    except ValueError as error:
        is_of_base = isinstance(error, BuildError)
        where = f" (base_model_name_or_path in its {peft.CONFIG} is the base)" * is_of_base
        raise BuildError(f"the adapter {adapter.name} cannot be merged: {error}{where}") from None
    has_own = tokenizer is None and adapter.has("tokenizer.json")
    return replace(
        base, adapter=adapter, tokenizer_files=adapter if has_own else base.tokenizer_files
    )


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
