"""Which layers a checkpoint's config says are quantized. Each producer has its own way to say."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from trtstack_builder.checkpoint.config import Config

# Takes a layer's name in the checkpoint. None: the config leaves it open, so the tensors decide.
Coverage = Callable[[str], bool | None]


def has_overrides(config: Config) -> bool:
    """Whether some layers of a GPTQ or AWQ checkpoint have settings of their own."""
    return bool(config.get("dynamic") or config.get("extra_config"))


def of_gptq_or_awq(config: Config) -> Coverage:
    """Loaders disagree on how these lists match, so a layer that one may mean is left open."""
    overrides = [re.sub(r"^[+-]:", "", pattern) for pattern in _strings(config.get("dynamic"))]
    excluded = _strings(config.get("modules_to_not_convert"))
    overrides += _strings(config.get("extra_config"))
    included = _strings(config.get("modules_in_block_to_quantize"))
    blocks = _strings(config.get("block_name_to_quantize") or config.get("to_quant_block_names"))

    def covers(layer: str) -> bool | None:
        if any(part in layer for part in excluded) or any(_matches(p, layer) for p in overrides):
            return None
        is_included = not included or layer.endswith(tuple(included))
        is_in_a_block = not blocks or any(f"{block}." in layer for block in blocks)
        return (is_included and is_in_a_block) or None

    return covers


def of_fp8(config: Config) -> Coverage:
    ignored = _strings([config.get("ignored_layers"), config.get("modules_to_not_convert")])
    return lambda layer: False if layer in ignored else None


def of_compressed_tensors(config: Config) -> Coverage:
    """An entry is a layer's name, its class, or `re:` and a pattern."""
    groups = config.section("config_groups")
    targets = _strings([groups.section(name).get("targets") for name in groups.fields])
    ignored = _strings(config.get("ignore"))

    def names(entry: str, layer: str) -> bool:
        return _matches(entry[3:], layer) if entry.startswith("re:") else entry == layer

    def covers(layer: str) -> bool | None:
        if any(names(entry, layer) for entry in ignored):
            return False
        if any(entry.endswith(f".{layer}") or layer.startswith(f"{entry}.") for entry in ignored):
            return None
        return "Linear" in targets or any(names(entry, layer) for entry in targets) or None

    return covers


def of_modelopt(config: Config) -> Coverage:
    """An entry is a name with wildcards."""
    ignored = _strings([config.get("ignore"), config.get("exclude_modules")])

    def covers(layer: str) -> bool | None:
        if any(fnmatchcase(layer, entry) for entry in ignored):
            return False
        return None if any(entry in layer for entry in ignored) else True

    return covers


def _strings(value: Any) -> list[str]:
    """Those of nested lists, or an object's keys."""
    if isinstance(value, str):
        return [value]
    items: Iterable[Any] = value if isinstance(value, list | dict) else ()
    return [string for item in items for string in _strings(item)]


def _matches(pattern: str, layer: str) -> bool:
    try:
        return re.match(pattern, layer) is not None
    except re.error:
        return False
