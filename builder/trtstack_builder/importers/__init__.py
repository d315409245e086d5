"""Reads checkpoints that are already quantized. To add a kind, write a file and list it here."""

from collections.abc import Callable
from pathlib import Path

from trtstack_builder.checkpoint.config import Config, read_json
from trtstack_builder.importers import awq, compressed_tensors, gptq, modelopt
from trtstack_builder.importers.scheme import Scheme

_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "modelopt": modelopt.read_scheme,
    "gptq": gptq.read_scheme,
    "awq": awq.read_scheme,
    "compressed-tensors": compressed_tensors.read_scheme,
}


def find_scheme(config: Config, folder: Path) -> Scheme | None:
    """How the checkpoint in `folder` is quantized, if it is."""
    if config.get("quantization_config") is not None:
        section = config.section("quantization_config")
        if section.get("quant_method") is not None or section.get("quant_algo") is None:
            return _METHODS[section.choice("quant_method", _METHODS, "")](section)
        return modelopt.read_scheme(section)
    path = folder / "hf_quant_config.json"  # all that ModelOpt's older releases write
    if path.exists():
        return modelopt.read_scheme(Config(read_json(path), file=path.name).section("quantization"))
    return None
