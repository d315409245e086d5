"""What a user may ask of a build."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from trtstack_builder import limits
from trtstack_builder.errors import BuildError

INT32_MAX = 2**31 - 1
MAX_RANKS = 64
FP4_QFORMATS = ("nvfp4", "mxfp4")

_CHOICES: dict[str, tuple[object, ...]] = {
    "target": ("cpu", "cuda", "tensorrt"),
    "task": ("auto", "generate", "embed", "score"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "qformat": (
        "full_prec",
        "fp8",
        "int8",
        "int4",
        "int8_sq",
        "int4_awq",
        "lut4",
        "mxfp4",
        "nvfp4",
        "fp8_block",
    ),
    "kv_cache_dtype": ("auto", "fp8", "int8"),
}
_QFORMAT_ALIASES = {"int8_wo": "int8", "int4_wo": "int4"}  # TensorRT-LLM's names
_CALIBRATED_QFORMATS = {
    "int8_sq": "int8",
    "int4_awq": "int4",
    "lut4": "lut4",
}  # and how each is stored
_LARGEST = {  # that the executor takes
    "max_seq_len": INT32_MAX,
    "max_batch_size": limits.MAX_BATCH_SIZE,
    "max_num_tokens": limits.MAX_NUM_TOKENS,
    "tokens_per_block": INT32_MAX,
    "tp_size": MAX_RANKS,
    "moe_tp_size": MAX_RANKS,
    "moe_ep_size": MAX_RANKS,
}
_BLOCK_SIZES = tuple(1 << n for n in range(4, limits.MAX_TOKENS_PER_BLOCK.bit_length()))
_GROUP_SIZES = (32, 64, 128)
_GROUPED = ("int4", "lut4")  # the stored formats that take --awq-block-size


@dataclass(frozen=True)
class BuildOptions:
    """The flags of `trtstack build`. A limit left at None takes the target's default."""

    target: str = "cpu"  # never "auto": the caller knows the machine
    dtype: str = "auto"
    qformat: str = "full_prec"
    kv_cache_dtype: str = "auto"
    tp_size: int = 1
    revision: str | None = None
    max_seq_len: int | None = None
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    tokens_per_block: int | None = None
    random_weights: bool = False
    gpu_arch: str | None = None
    keep_onnx: bool = False
    awq_block_size: int | None = None
    fp8_expert_inputs: bool = False
    fp8_head: bool = False
    tokenizer: str | None = None  # a folder or a hub name, in place of the model's own files
    ignore_model_code: bool = False
    # Any engine can return logits. These have ModelRunnerCpp do so unasked, as TensorRT-LLM's does.
    gather_context_logits: bool = False
    gather_generation_logits: bool = False
    # Of `tp_size`'s two factors, this splits each expert's width and that deals the experts.
    moe_tp_size: int | None = None
    moe_ep_size: int | None = None
    fp4_inputs: bool = False
    task: str = "auto"  # what the checkpoint's files say
    max_image_tokens: int | None = None  # of one image; 0 leaves the vision tower out
    draft_head: str | None = None  # a folder or a hub name, of an EAGLE-3 or DFlash head
    mtp: bool = False  # whether the checkpoint's own MTP layer drafts

    @property
    def stored_format(self) -> str:
        return _CALIBRATED_QFORMATS.get(self.qformat, self.qformat)

    @property
    def needs_calibration(self) -> bool:
        return self.qformat in _CALIBRATED_QFORMATS and not self.random_weights

    def with_qformat(self, qformat: str) -> "BuildOptions":
        group_size = self.awq_block_size if qformat.startswith(_GROUPED) else None
        fp4_inputs = self.fp4_inputs and qformat in FP4_QFORMATS
        return replace(self, qformat=qformat, awq_block_size=group_size, fp4_inputs=fp4_inputs)

    def without_head(self) -> "BuildOptions":
        return replace(self, draft_head=None, mtp=False)

    def _check_head(self) -> None:
        if isinstance(self.draft_head, os.PathLike):
            path = Path(self.draft_head).expanduser().absolute()
            object.__setattr__(self, "draft_head", str(path))
        name = self.draft_head
        if name is not None and not (name and isinstance(name, str)):
            raise BuildError(f"--draft-head must be a folder or a hub name, not {name!r}")
        if name and self.mtp:
            raise BuildError("give --draft-head or --mtp, not both")
        if (name or self.mtp) and self.target == "tensorrt":
            flag = "--mtp" if self.mtp else "--draft-head"
            raise BuildError(f"{flag} is not supported on the tensorrt target: use --target cuda")

    def __post_init__(self) -> None:
        object.__setattr__(self, "qformat", _QFORMAT_ALIASES.get(self.qformat, self.qformat))
        if isinstance(self.tokenizer, os.PathLike):
            object.__setattr__(self, "tokenizer", str(Path(self.tokenizer).expanduser().absolute()))
        if self.tokenizer is not None and not (self.tokenizer and isinstance(self.tokenizer, str)):
            raise BuildError(f"--tokenizer must be a folder or a hub name, not {self.tokenizer!r}")
        self._check_head()
        for name, choices in _CHOICES.items():
            _check_choice(name, getattr(self, name), choices)
        for name, most in _LARGEST.items():
            value = getattr(self, name)
            is_unset = value is None and name != "tp_size"
            if not is_unset and not (type(value) is int and 1 <= value <= most):
                raise BuildError(
                    f"{flag_of(name)} must be a whole number from 1 to {most}, not {value!r}"
                )
        if not (type(most := self.max_image_tokens or 0) is int and 0 <= most <= INT32_MAX):
            raise BuildError(f"--max-image-tokens must be a whole number from 0, not {most!r}")
        if self.tokens_per_block is not None:
            _check_choice("tokens_per_block", self.tokens_per_block, _BLOCK_SIZES)
        if self.awq_block_size is not None:
            _check_choice("awq_block_size", self.awq_block_size, _GROUP_SIZES)
            if self.stored_format not in _GROUPED:
                raise BuildError(
                    f"--awq-block-size is for int4, int4_awq and lut4, not {self.qformat}"
                )
        for name in ("fp8_expert_inputs", "fp4_inputs", "fp8_head"):
            if getattr(self, name) and self.target != "cuda":
                raise BuildError(f"{flag_of(name)} is for --target cuda, not {self.target}")
        for name in ("gpu_arch", "keep_onnx"):
            if getattr(self, name) not in (None, False) and self.target != "tensorrt":
                raise BuildError(f"{flag_of(name)} is for --target tensorrt, not {self.target}")


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        supported = ", ".join(map(str, choices))
        raise BuildError(f"{flag_of(name)} {value} is not supported (supported: {supported})")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(options: Any) -> tuple[str, ...]:
    """The command line that gives a dataclass of options."""
    words: list[str] = []
    for field in fields(options):
        value = getattr(options, field.name)
        if value != field.default:
            words.append(field.metadata.get("flag") or flag_of(field.name))
            words += [] if value is True else [str(value)]
    return tuple(words)
