"""TensorRT-LLM's flags that have no counterpart here. docs/from-tensorrt-llm.md lists them.

A flag is accepted where it asks for what trtstack does anyway. Otherwise it is refused, with what
to do instead.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

Command = Callable[..., Any]


@dataclass(frozen=True)
class Flag:
    name: str  # as TensorRT-LLM spells it, less the dashes before it
    advice: str = ""
    accepts: str | bool | None = None  # the one value that holds here; True for a switch
    is_switch: bool = False

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    def objection_to(self, value: str | bool | None) -> str | None:
        if value in (None, False, self.accepts):
            return None
        given = self.spelling if self.is_switch else f"{self.spelling} {value}"
        return f"{given} is not supported: {self.advice}"


def _always_on(name: str) -> Flag:
    return Flag(name, "leave it out, since this is always on", accepts="enable")


def _always_true(name: str) -> Flag:
    return Flag(name, accepts=True, is_switch=True)


_BEAMS = Flag("max_beam_width", "there is no beam search, so sample several sequences", "1")
_PIPELINE = Flag("pp_size", "split the model with --tp-size", "1")
_PRECISION = "leave it out, and set the precision with --dtype and --qformat"
_SPECULATION = "leave it out, and give run or serve --speculate-ngram or --draft-engine"
_ADAPTERS = "merge the adapter into the checkpoint, and build that"
_SETTINGS = "give each setting as a flag"

BUILD_FLAGS = (
    Flag("max_input_len", "use --max-seq-len, which bounds the prompt plus the output"),
    _BEAMS,
    _PIPELINE,
    Flag("kv_cache_type", "leave it out, since the cache is always paged", "paged"),
    _always_on("paged_kv_cache"),
    _always_on("context_fmha"),
    _always_on("use_paged_context_fmha"),
    _always_on("remove_input_padding"),
    _always_on("use_fused_mlp"),
    Flag("use_fp8_context_fmha", "only the cache can be FP8, with --kv-cache-dtype", "disable"),
    Flag("gemm_plugin", _PRECISION, "auto"),
    Flag("gpt_attention_plugin", _PRECISION, "auto"),
    Flag("multiple_profiles", "leave it out, since kernels are chosen for each step's size"),
    Flag("reduce_fusion", "leave it out, since an all-reduce is never fused", "disable"),
    _always_true("gather_context_logits"),
    _always_true("gather_generation_logits"),
    _always_true("gather_all_token_logits"),
    Flag("speculative_decoding_mode", _SPECULATION),
    Flag("max_draft_len", "give it to run or serve, since any engine can check drafts"),
    Flag("lora_plugin", _ADAPTERS),
    Flag("lora_dir", _ADAPTERS),
    Flag("max_lora_rank", _ADAPTERS),
    Flag("workers", "leave it out, since one process builds every rank", "1"),
    Flag("quantize_lm_head", "--qformat decides the head's format", is_switch=True),
)

SERVE_FLAGS = (
    Flag("tokenizer", "give it to `trtstack build`, and serve that engine"),
    Flag("backend", "leave it out, or choose a --target"),
    _BEAMS,
    _PIPELINE,
    Flag("ep_size", "--tp-size divides the experts among the ranks"),
    Flag("kv_cache_dtype", "give it to `trtstack build`, and serve that engine", "auto"),
    _always_true("enable_chunked_prefill"),
    Flag("trust_remote_code", "leave it out, since no checkpoint's code is run", is_switch=True),
    Flag("extra_llm_api_options", _SETTINGS),
    Flag("config", _SETTINGS),
)


def tensorrt_llm_flags(flags: Sequence[Flag]) -> Callable[[Command], Command]:
    """Adds hidden options, which the command never sees. One error names all that are refused."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def checking(*args: Any, **given: Any) -> Any:
            objections = [flag.objection_to(given.pop(flag.name)) for flag in flags]
            if any(objections):
                raise click.UsageError("; ".join(filter(None, objections)))
            return command(*args, **given)

        decorated: Command = checking
        for flag in flags:
            spellings = dict.fromkeys([flag.spelling, f"--{flag.name}"])
            add = click.option(*spellings, flag.name, is_flag=flag.is_switch, hidden=True)
            decorated = add(decorated)
        return decorated

    return decorate
