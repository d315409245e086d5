"""Reads a LoRA adapter from a folder that PEFT saved, for a merge or for an engine that runs."""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Floats = NDArray[np.float32]

_TYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_FACTOR = re.compile(
    r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?"
)
_OF_A_TOWER = re.compile(r"vision|visual|connector|projector")
# These are read here, or say only where the tensors are or how they were trained. Any other setting
# must be off.
_SETTINGS = """
    peft_type peft_version base_model_name_or_path revision task_type auto_mapping inference_mode r
    lora_alpha rank_pattern alpha_pattern use_rslora use_dora target_modules target_parameters
    exclude_modules layers_to_transform layers_pattern modules_to_save modules_to_tie bias
    target_modules_to_tie ensure_weight_tying lora_dropout fan_in_fan_out init_lora_weights
    loftq_config eva_config corda_config astra_config lora_ga_config velora_config megatron_core
    qalora_group_size runtime_config merge_weights
    """.split()  # noqa: SIM905
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# A parameter that holds all of a layer's experts, and the matrices that each has in it.
_STACKS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}


class AdapterError(ValueError):
    """An adapter cannot be applied. The message is one line."""


@dataclass(frozen=True)
class Base:
    """The model that an adapter is to fit."""

    shapes: Mapping[str, Sequence[int]]  # of its tensors; a matrix's is [outputs, inputs]
    optional_prefix: str = ""
    renames: Sequence[Sequence[str]] = ()  # patterns in others' names, and their replacements
    interleaved: bool = False  # whether stacked experts' gates and ups alternate
    transposed: bool = False  # whether a stack is [experts, inputs, outputs]

    def find(self, name: str) -> str | None:
        renamed = name
        for pattern, replacement in self.renames:
            renamed = re.sub(pattern, replacement, renamed)
        spellings = (name, renamed, self.optional_prefix + renamed)
        return next((each for each in spellings if each in self.shapes), None)


@dataclass(frozen=True)
class Change:
    """A matrix W [rows, columns] becomes V = W + b a. Under DoRA, V is then rescaled."""

    a: Floats  # [rank, columns]
    b: Floats  # [rows, rank], with the adapter's scale
    lengths: Floats | None = None  # that V's rows are to have, or a table's columns
    is_table: bool = False
    gains: Floats | None = None  # in the place of `lengths`: what those are multiplied by


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def read(self, first: int = 0, end: int | None = None) -> Floats:
        """Some rows. The file is not mapped, since a trainer may be writing over it."""
        rows, each = len(range(self.shape[0])[first:end]), math.prod(self.shape[1:])
        dtype = np.dtype(_TYPES[self.dtype])
        offset = self.offset + first * each * dtype.itemsize
        values = np.fromfile(self.path, dtype, rows * each, offset=offset)
        if len(values) < rows * each or not np.isfinite(floats := values.astype(np.float32)).all():
            raise AdapterError(f"{self.name} is cut short, or holds NaN or infinite values")
        return floats.reshape(rows, *self.shape[1:])


@dataclass(frozen=True)
class Adapter:
    """By the base's names. Its shapes have been checked, and no numbers read yet."""

    changes: dict[str, Callable[[], Change]] = field(default_factory=dict)
    trained: dict[str, Stored] = field(default_factory=dict)  # whole, in the base's place
    copied: dict[str, Stored] = field(default_factory=dict)  # of the base's own embeddings


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except OSError as error:
        raise AdapterError(f"its {CONFIG} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise AdapterError(f"its {CONFIG} is not a JSON object")
    if config.get("peft_type") != "LORA":
        raise AdapterError(f"peft_type = {config.get('peft_type')!r} is not supported, only LORA")
    for name, value in config.items():
        if value and name not in _SETTINGS:
            raise AdapterError(f"{name} in its {CONFIG} is not supported")
    if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights = {start!r} is not supported, since it changed the base: have PEFT "
            "convert it, with save_pretrained's path_initial_model_for_weight_conversion"
        )
    return config


def list_tensors(folder: Path) -> dict[str, Stored]:
    path = folder / WEIGHTS
    if not path.is_file():
        is_pickled = (folder / "adapter_model.bin").exists()
        why = ". Its adapter_model.bin is a pickle, which can run code: convert it" * is_pickled
        raise AdapterError(f"it has no {WEIGHTS}{why}")
    try:
        safe_open(path, framework="numpy")  # checks the header
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise AdapterError(f"its {WEIGHTS} is damaged or cannot be read ({error})") from None
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        name, shape = key.removeprefix("base_model.model."), tuple(entry["shape"])
        if entry["dtype"] not in _TYPES or not shape or 0 in shape:
            raise AdapterError(f"{name} is {entry['dtype']} {list(shape)}, which is not supported")
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = Stored(path, name, entry["dtype"], shape, offset)
    return tensors


def read_adapter(folder: Path, base: Base, unused: str | None = None) -> Adapter:
    """`unused` matches the tensors to pass over."""
    reader = _Reader(read_config(folder), base)
    modules: dict[str, dict[str, Stored]] = {}
    for name, stored in list_tensors(folder).items():
        if unused and re.search(unused, name):
            continue
        if factor := _FACTOR.fullmatch(name):
            modules.setdefault(factor[1], {})[factor[2]] = stored
        else:
            reader.add_whole(stored)
    for module, factors in modules.items():
        reader.add_module(module, factors)
    if not (reader.adapter.changes or reader.adapter.trained):
        raise AdapterError("it changes none of the model's tensors")
    return reader.adapter


class _Reader:
    def __init__(self, config: dict[str, Any], base: Base) -> None:
        self._config, self._base, self.adapter = config, base, Adapter()

    def add_whole(self, stored: Stored) -> None:
        name = self._base.find(stored.name.replace(".base_layer.", "."))
        module = stored.name.rpartition(".")[0]
        is_trained = stored.name.endswith(".bias") or any(
            f".{each}." in f".{module}." for each in self._names("modules_to_save")
        )
        if name is None and is_trained:
            name = stored.name  # whoever takes whole tensors knows of more than matrices
        if name is None:
            raise AdapterError(f"{stored.name} is not supported: the model has no such matrix")
        (self.adapter.trained if is_trained else self.adapter.copied)[name] = stored

    def add_module(self, module: str, factors: dict[str, Stored]) -> None:
        is_table = "embedding_A" in factors
        kinds = ["embedding_A", "embedding_B"] if is_table else ["A", "B"]
        kinds += ["magnitude_vector"] if self._config.get("use_dora") else []
        name = self._base.find(f"{module}.weight")
        if name is None and sorted(factors) == ["A", "B"] and len(factors["B"].shape) > 2:
            if factors["B"].read().any():
                raise AdapterError(f"it changes {module}, and a convolution takes no adapter")
            return  # training never reached it
        if sorted(factors) != kinds or any(len(factors[kind].shape) != 2 for kind in kinds[:2]):
            raise AdapterError(f"{module} must have the matrices lora_{' and lora_'.join(kinds)}")
        a, b, *lengths = (factors[kind] for kind in kinds)
        if name is None:
            if not lengths and not is_table and self._add_experts(module, a, b):
                return
            if not lengths and not is_table and not b.read().any():
                return  # training never reached it, as in a vision tower
            if _OF_A_TOWER.search(module):
                raise AdapterError(f"it changes {module}, of a vision tower: merge it with PEFT")
            raise AdapterError(f"it changes {module}, and the model has no such matrix")
        shape = tuple(self._base.shapes[name])
        found = (a.shape[1], b.shape[0]) if is_table else (b.shape[0], a.shape[1])
        sizes = {each.shape for each in lengths} | {b.shape[:1]}
        if found != shape or a.shape[0] != b.shape[1] or len(sizes) > 1:
            raise AdapterError(
                f"it is for another base: its {module} has factors of {list(b.shape)} and "
                f"{list(a.shape)}, and the model's matrix is {list(shape)}"
            )
        is_parameter = any(f".{module}.weight".endswith(f".{each}") for each in self._parameters)
        scale = self._scale(f"{module}.weight" if is_parameter else module, a.shape[0])

        def read() -> Change:
            first, second = a.read(), b.read() * scale
            first, second = (second.T, first.T) if is_table else (first, second)
            return Change(first, second, lengths[0].read() if lengths else None, is_table)

        self._add(name, read)

    def _add_experts(self, wrapper: str, a: Stored, b: Stored) -> bool:
        """Of `target_parameters`. PEFT nests a wrapper for each, and names none."""
        module = wrapper.replace(".base_layer", "")
        if (first := self._base.find(f"{module}.0.down_proj.weight")) is None:
            return False
        prefix, shapes = first.removesuffix(".0.down_proj.weight"), self._base.shapes
        count = next(
            e for e in range(len(shapes)) if f"{prefix}.{e}.down_proj.weight" not in shapes
        )
        stacks = (
            "gate_up_proj" if f"{prefix}.0.gate_proj.weight" in shapes else "up_proj",
            "down_proj",
        )

        def fitting(outputs: int, inputs: int) -> list[str]:
            return [
                stack
                for stack in stacks
                for rows, columns in [shapes[f"{prefix}.0.{_STACKS[stack][0]}.weight"]]
                if (rows * len(_STACKS[stack]), columns) == (outputs, inputs)
            ]

        by_way = {False: fitting(b.shape[0], a.shape[1]), True: fitting(a.shape[1], b.shape[0])}
        is_reversed = self._reverses_experts() if all(by_way.values()) else bool(by_way[True])
        if not (found := by_way[is_reversed]) or a.shape[0] != b.shape[1] or a.shape[0] % count:
            raise AdapterError(
                f"it is for another base: its {module} has factors of {list(b.shape)} and "
                f"{list(a.shape)}, which fit none of the model's experts"
            )
        named = [stack for stack in found if any(p.endswith(stack) for p in self._parameters)]
        stack = (named or found)[0 if wrapper != module else -1]
        rank, parts = a.shape[0] // count, _STACKS[stack]
        scale = self._scale(f"{module}.{stack}", rank)
        whole = functools.cache(lambda: (a.read().reshape(count, rank, -1), b.read() * scale))

        def read(expert: int, part: int) -> Change:
            first, second = whole()[0][expert], whole()[1][:, expert::count]
            first, second = (second.T, first.T) if is_reversed else (first, second)
            if self._base.interleaved:
                return Change(first, second[part :: len(parts)])
            return Change(first, np.split(second, len(parts))[part])

        for expert in range(count):
            for index, part in enumerate(parts):
                self._add(
                    f"{prefix}.{expert}.{part}.weight", functools.partial(read, expert, index)
                )
        return True

    def _reverses_experts(self) -> bool:
        """Whether A runs over a stack's outputs, which shapes cannot always tell.

        Which of its axes PEFT takes for the inputs follows its release, and a flag that only
        gpt-oss, whose stacks are interleaved, has.
        """
        release = tuple(map(int, re.findall(r"\d{1,9}", str(self._config.get("peft_version")))[:3]))
        is_flagged = self._base.interleaved
        takes_the_last = (
            not is_flagged if release > (0, 19, 0) else is_flagged and release >= (0, 19)
        )
        return takes_the_last == self._base.transposed

    def _add(self, name: str, read: Callable[[], Change]) -> None:
        if self.adapter.changes.setdefault(name, read) is not read:
            raise AdapterError(f"it changes {name} twice")

    @property
    def _parameters(self) -> list[str]:
        return self._names("target_parameters")

    def _names(self, setting: str) -> list[str]:
        names = self._config.get(setting) or []
        return list(map(str, names if isinstance(names, list) else [names]))

    def _scale(self, module: str, rank: int) -> np.float32:
        if (said := self._setting(module, "r", "rank_pattern")) != rank:
            raise AdapterError(f"{module} has rank {rank}, but its {CONFIG} says {said}")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return np.float32(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _setting(self, module: str, usual: str, by_pattern: str) -> float:
        """The first pattern that matches counts."""
        try:
            patterns = self._config.get(by_pattern) or {}
            matching = (key for key in patterns if re.match(rf"(.*\.)?({key})$", module))
            key = next(matching, None)
            value = float(self._config.get(usual, 8) if key is None else patterns[key])
        except (re.error, TypeError, ValueError, OverflowError):
            value = math.nan
        if not abs(value) < 1e30:
            raise AdapterError(f"{usual} or {by_pattern} in its {CONFIG} is not valid")
        return int(value) if value.is_integer() else value
