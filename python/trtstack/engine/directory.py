"""Reads an engine directory's description, without the builder or the C++ module.

docs/internals/engine-format.md describes what is read here.
"""

import itertools
import json
import os
import shlex
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtstack_machine.text_hashes import config_was_changed, text_has_sha256

FORMAT_NAME = "trtstack-engine"
FORMAT_VERSIONS = (1, 2)
TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

HEADER = struct.Struct("<8sIIQQQQ")
_REBUILD = "rebuild it with `trtstack build`"
_START_AFRESH = f"delete the engine and {_REBUILD}"  # a build would not write over it

# The fields that front ends rely on: a type, a list of one kind of item, or an object.
_CONFIG_SHAPE = {
    "target": str,
    "source": {"model": str},
    "pretrained_config": {"vocab_size": int, "max_position_embeddings": int, "quantization": dict},
    "build_config": dict.fromkeys(
        ("max_seq_len", "max_batch_size", "max_num_tokens", "tokens_per_block"), int
    ),
    "eos_token_ids": [int],
    "files": dict,
}
_SAMPLING_TYPES = {
    "top_k": (int,),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), (int, float)),
}


class EngineError(ValueError):
    """A folder is not an engine, or is a damaged one. The message is one line."""


def rank_file(rank: int) -> str:
    return f"rank{rank}.engine"


def is_engine(path: str | os.PathLike[str]) -> bool:
    """Whether a folder claims to be an engine. Opening it says if it is a sound one."""
    try:
        return _read_config(Path(path))[0].get("format") == FORMAT_NAME
    except EngineError:
        return os.path.isfile(Path(path) / rank_file(0))  # noqa: PTH113  # this one never raises


@dataclass(frozen=True)
class Engine:
    path: Path
    config: dict[str, Any]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Engine":
        """Checks config.json, that its files are there, and the sizes of the engine files.

        Their hashes are checked by what reads them: `read_file`, and the executor.
        """
        engine, edited = cls.open_edited(path)
        if edited:
            raise engine.changed(edited)
        if gone := [name for name in engine.files if not (engine.path / name).is_file()]:
            raise engine._damaged_or_edited(f"{gone[0]} is missing")
        return engine

    @classmethod
    def open_edited(cls, path: str | os.PathLike[str]) -> tuple["Engine", list[str]]:
        """Lets text files be missing, and lists config.json if that has been changed."""
        config, content = _read_config(Path(path))
        engine = cls(Path(path), config)
        engine._check_format()
        engine._check_shape(config, _CONFIG_SHAPE, "")
        engine._check_shape(config.get("edited", []), [str], "edited")
        engine._check_shape(config.get("draft_head", {}), dict, "draft_head")
        engine._check_sampling_defaults()
        engine._check_files()
        return engine, ["config.json"] if config_was_changed(content) else []

    @property
    def target(self) -> str:
        return str(self.config["target"])

    @property
    def qformat(self) -> str:
        quantization = self.config["pretrained_config"]["quantization"]
        return str(quantization.get("quant_algo") or "full_prec")

    @property
    def vocab_size(self) -> int:
        return int(self.config["pretrained_config"]["vocab_size"])

    @property
    def world_size(self) -> int:
        """How many ranks it has, each with a file of its own."""
        match self.config["pretrained_config"].get("mapping", {"world_size": 1}):
            case {"world_size": int(size)} if size >= 1:
                return size
        raise self.damaged("pretrained_config.mapping in config.json has no valid world_size")

    @property
    def rank_bytes(self) -> list[int]:
        return [self.config["files"][rank_file(rank)]["size"] for rank in range(self.world_size)]

    @property
    def max_seq_len(self) -> int:
        return int(self.config["build_config"]["max_seq_len"])

    @property
    def eos_token_ids(self) -> list[int]:
        return list(self.config["eos_token_ids"])

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What the checkpoint's generation_config.json asks for, where a request says nothing."""
        return dict(self.config.get("sampling_defaults", {}))

    @property
    def task(self) -> str:
        """What it is for: "generate", "embed" or "score"."""
        match self.config.get("pooling"):
            case None:
                return "generate"
            case {"task": "embed" | "score" as task}:
                return str(task)
        raise self.damaged("pooling in config.json has no valid task")

    @property
    def files(self) -> list[str]:
        """The engine's own files. Whatever else lies in its folder is no part of it."""
        return [name for name, entry in self.config["files"].items() if not entry.get("optional")]

    def check_built_with(self, options: dict[str, Any]) -> None:
        """An engine takes no build option, but for those that it was built with."""
        model, head = self.config["pretrained_config"], self.config.get("draft_head", {})
        own = {
            "target": ("auto", self.target),
            "dtype": ("auto", model.get("dtype")),
            "task": ("auto", self.task),
            "qformat": (self.qformat,),
            "kv_cache_dtype": ("auto", model["quantization"].get("kv_cache_quant_algo")),
            "tp_size": (self.world_size,),
            "mtp": (head.get("kind") == "mtp",),
            "draft_head": (head.get("source"),),
            **{
                name: (model.get("mapping", {}).get(name),)
                for name in ("moe_tp_size", "moe_ep_size")
            },
        }
        unmet = [name for name, value in options.items() if value not in own.get(name, ())]
        if "tp_size" in unmet:
            raise ValueError(
                f"{self.path} was built with --tp-size {self.world_size}, so it cannot run on "
                f"{options['tp_size']!r} ranks: give the model instead"
            )
        if unmet:
            raise ValueError(
                f"{self.path} is already an engine, so {' and '.join(unmet)} cannot apply: "
                "give the model instead"
            )

    def check_windows(self, windows: Sequence[int], max_seq_len: int | None = None) -> None:
        """Refuses attention windows, repeated over the layers, that would hide a token from one."""
        plan, longest = self.read_plan(), max_seq_len or self.max_seq_len
        own = [min(group.get("window", longest), longest) for group in plan["kv_groups"]]
        layers = [own[op["kv_group"]] for op in plan.get("operations", ()) if "kv_group" in op]
        # TensorRT's plans list no layers, so there each window must suit any.
        for given, needed in zip(itertools.cycle(windows), layers or [max(own)] * len(windows)):
            if given < needed:
                raise ValueError(
                    f"a max_attention_window of {given} is not supported, since a layer attends to "
                    f"{needed} tokens: leave it out, or lower max_seq_len to it"
                )

    def read_file(self, name: str) -> bytes | None:
        """The bytes that were built into the engine under this name, or None if it has none."""
        if name not in self.files:
            return None
        content = (self.path / name).read_bytes()
        if not text_has_sha256(content, self.config["files"][name]["sha256"]):
            raise self.changed([name])
        return content

    def read_plan(self, rank: int = 0) -> dict[str, Any]:
        if not 0 <= rank < self.world_size:
            raise ValueError(
                f"{self.path} has no rank {rank}: it was built with --tp-size {self.world_size}"
            )
        name = rank_file(rank)
        with (self.path / name).open("rb") as file:
            header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
            magic, version, _, _, _, offset, size = HEADER.unpack(header)
            ends_with_plan = offset + size == os.fstat(file.fileno()).st_size
            if magic != b"TRTSTACK" or version not in FORMAT_VERSIONS or not ends_with_plan:
                raise self.damaged(f"{name} has a bad header")
            file.seek(offset)
            plan = _parse_object(file.read(size))
        if plan is None:
            raise self.damaged(f"the plan in {name} is not a JSON object")
        return plan

    def damaged(self, problem: str) -> EngineError:
        return EngineError(f"the engine {self.path} is damaged: {problem}; {_REBUILD}")

    def changed(self, names: list[str]) -> EngineError:
        """For files that do not have their hashes. Only text can have been edited on purpose."""
        problem = ", and ".join(f"{name} does not have the hash in config.json" for name in names)
        if not set(names) <= {"config.json", *TEXT_FILES}:
            return self.damaged(problem)
        return self._damaged_or_edited(problem)

    def _damaged_or_edited(self, problem: str) -> EngineError:
        return EngineError(
            f"the engine {self.path} is damaged or edited: {problem}; to keep an edit, run "
            f"`trtstack seal {shlex.quote(str(self.path))}`, or else {_START_AFRESH}"
        )

    def _check_format(self) -> None:
        if self.config.get("format") != FORMAT_NAME:
            if "pretrained_config" in self.config:
                raise EngineError(
                    f"{self.path} is a TensorRT-LLM engine, which trtstack cannot open: "
                    "run `trtstack build` on its Hugging Face checkpoint"
                )
            raise EngineError(
                f"{self.path} is not an engine; if it is a checkpoint, run `trtstack build` on it"
            )
        if (version := self.config.get("format_version")) not in FORMAT_VERSIONS:
            raise EngineError(
                f"the engine {self.path} has format version {version!r}, but this trtstack reads "
                f"up to version {FORMAT_VERSIONS[-1]}: upgrade trtstack, or {_REBUILD}"
            )

    def _check_shape(self, value: Any, shape: Any, name: str) -> None:
        expected_type: Any = shape if isinstance(shape, type) else type(shape)
        if not isinstance(value, expected_type):
            raise self.damaged(f"{name} in config.json is missing or has the wrong type")
        if isinstance(shape, list):
            for item in value:
                self._check_shape(item, shape[0], name)
        elif isinstance(shape, dict):
            for key, inner in shape.items():
                self._check_shape(value.get(key), inner, f"{name}.{key}" if name else key)

    def _check_sampling_defaults(self) -> None:
        self._check_shape(self.config.get("sampling_defaults", {}), dict, "sampling_defaults")
        for name, value in self.sampling_defaults.items():
            if type(value) not in _SAMPLING_TYPES.get(name, ()):
                raise self.damaged(f"sampling_defaults.{name} in config.json is not valid")

    def _check_files(self) -> None:
        for name, entry in self.config["files"].items():
            self._check_shape(entry, dict, f"files.{name}")
            if Path(name).name != name:
                raise self.damaged(f"config.json lists {name}, which is outside the engine")
            if not entry.get("optional") and not isinstance(entry.get("sha256"), str):
                raise self.damaged(f"config.json has no hash for {name}")
        for name in self.files:
            if name not in TEXT_FILES and not (self.path / name).is_file():
                raise self.damaged(f"{name} is missing")
        for name in map(rank_file, range(self.world_size)):
            entry = self.config["files"].get(name)
            self._check_shape(entry, {"size": int}, f"files.{name}")
            if (size := (self.path / name).stat().st_size) != entry["size"]:
                raise self.damaged(f"{name} has {size} bytes instead of {entry['size']}")


def _read_config(folder: Path) -> tuple[dict[str, Any], bytes]:
    try:
        content = (folder / "config.json").read_bytes()
    except FileNotFoundError:
        if not folder.exists():
            raise EngineError(
                f"{folder} does not exist: make an engine with `trtstack build MODEL -o DIR`"
            ) from None
        raise EngineError(
            f"{folder} is not an engine: it has no config.json; make one with `trtstack build`"
        ) from None
    except NotADirectoryError:
        raise EngineError(f"{folder} is a file: give the engine's folder") from None
    except OSError as error:
        raise EngineError(
            f"cannot read {folder / 'config.json'}: {error.strerror}; mend that, or {_REBUILD}"
        ) from None
    if (config := _parse_object(content)) is None:
        raise EngineError(
            f"{folder / 'config.json'} is damaged: it is not a JSON object; {_START_AFRESH}"
        )
    return config, content


def _parse_object(text: bytes) -> dict[str, Any] | None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None
