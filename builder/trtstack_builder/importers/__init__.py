"""Reads checkpoints that are already quantized. To add a kind, write a file and list it here."""

from collections.abc import Callable
from contextlib import suppress

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.raw import raw_tensors
from trtstack_builder.checkpoint.small_files import SmallFiles
from trtstack_builder.checkpoint.source import Source
from trtstack_builder.errors import BuildError
from trtstack_builder.importers import (
    auto_round,
    awq,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from trtstack_builder.importers.scheme import Scheme

_METHODS: dict[str, Callable[[Config], Scheme | None]] = {
    "modelopt": modelopt.read_scheme,
    "gptq": gptq.read_scheme,
    "awq": awq.read_scheme,
    "auto-round": auto_round.read_scheme,
    "compressed-tensors": compressed_tensors.read_scheme,
    "fp8": fp8.read_scheme,
    "fbgemm_fp8": fp8.read_scheme,
    "mxfp4": mxfp4.read_scheme,
}
_OLDER_NAMES = {
    "intel/auto-round": "auto-round",
    "auto_round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "sparseml": "compressed-tensors",
}
# Where producers' older releases keep the settings, and whose file each is.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "",
}


def find_scheme(source: Source) -> Scheme | None:
    """How the checkpoint is quantized, if it is. config.json outranks the files beside it."""
    for config in (source.config, source.config.section("text_config")):
        for name, usual in (("quantization_config", ""), ("compression_config", "sparseml")):
            if (section := config.section(name)).fields:
                if kind := config.get("expert_dtype"):  # DeepSeek V4 has it outside
                    section = section.with_fields(expert_dtype=kind)
                return _read(section, usual)
    for name, usual in _SIDE_FILES.items():
        if source.files.has(name) and not _is_left_over(source):
            file = SmallFiles(source.files).json(name)
            return _read(file.section("quantization") if usual == "modelopt" else file, usual)
    return None


def _read(config: Config, usual_method: str) -> Scheme | None:
    usual_method = "modelopt" if config.get("quant_algo") else usual_method
    named = str(config.get("quant_method", usual_method)).lower()
    if (method := _OLDER_NAMES.get(named, named)) not in _METHODS:
        raise config.error("quant_method", f"is not supported (supported: {', '.join(_METHODS)})")
    return _METHODS[method](config.with_fields(quant_method=method))


def _is_left_over(source: Source) -> bool:
    """Whether weights at hand show a side file to be another checkpoint's. None are fetched."""
    if source.files.commit is None:
        with suppress(BuildError):
            tensors = (t for path in source.weight_files() for t in raw_tensors(path).values())
            return all(tensor.dtype in ("F32", "F16", "BF16") for tensor in tensors)
    return False
