"""Sorts the keywords of `LLM` into those of the build and those of the executor."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trtstack.compat.engine_options import ENGINE_OPTIONS, settle_formats, unused_by_format
from trtstack.compat.rules import Settings, Translation
from trtstack.executor import ExecutorConfig, LogitsPostProcessorConfig
from trtstack.executor.options import Options
from trtstack.executor.runtime_options import RuntimeOptions
from trtstack.support.progress import show_notice

_LIMITS = ("max_seq_len", "max_batch_size", "max_num_tokens")
_LOGITS = ("gather_context_logits", "gather_generation_logits")
_CHAT = ("chat_template", "tool_call_parser", "reasoning_parser", "trust_special_tokens")
_BUILD = (
    *("target", "qformat", "dtype", "kv_cache_dtype", "revision", "tp_size", "tokens_per_block"),
    *("draft_head", "mtp"),
    *("awq_block_size", "random_weights", "ignore_model_code", "calibrate", "calib_text"),
    *("calib_size", "calib_max_seq_length", "calib_batch_size", "moe_tp_size", "moe_ep_size"),
    *("max_size", "task", "max_image_tokens"),
    *("fp8_expert_inputs", "fp4_inputs", "fp8_head"),
)
_EXECUTOR = [field.name for field in dataclasses.fields(ExecutorConfig)]
_RUNTIME = [field.name for field in dataclasses.fields(RuntimeOptions)]


@dataclass(frozen=True)
class LlmOptions:
    build: Settings
    stored: Settings  # what a saved engine keeps, though no rebuild is needed to change it
    chat: Settings
    executor: ExecutorConfig


def sort_options(given: Mapping[str, Any]) -> LlmOptions:
    """Prints one notice of the options that have no effect."""
    given = {name: value for name, value in given.items() if value is not None}
    own = {
        name: given.pop(name)
        for name in _EXECUTOR
        if name in given and not isinstance(given[name], Mapping | SimpleNamespace)
    }
    named = given.pop("logits_post_processor_map", given.pop("logits_processor_map", None))
    if (batched := given.pop("batched_logits_processor", None)) is not None or named:
        if "logits_post_processor_config" in own:
            raise ValueError("with a logits_post_processor_config, put all processors in it")
        own["logits_post_processor_config"] = LogitsPostProcessorConfig(named, batched)
    cache = own.get("kv_cache_config")  # that of trtstack.llmapi has fields of the build too
    given.setdefault("kv_cache_dtype", getattr(cache, "dtype", None))
    given.setdefault("tokens_per_block", getattr(cache, "tokens_per_block", None))

    translation = Translation(ENGINE_OPTIONS)
    settings = translation.read(given) | own
    translation.without_effect += settle_formats(settings)
    for name in unused_by_format(settings):
        del settings[name]
        translation.without_effect.append(name)

    def take(*names: str) -> Settings:
        return {name: settings.pop(name) for name in names if name in settings}

    build, chat, stored = take(*_BUILD), take(*_CHAT), take(*_LIMITS, *_LOGITS)
    limits = {name: stored[name] for name in _LIMITS if name in stored}
    runtime = ExecutorConfig(**RuntimeOptions(**take(*_RUNTIME)).llm_keywords())
    runtime.kv_cache_config.event_buffer_max_size = settings.pop("event_buffer_max_size", 0)
    if unknown := sorted(settings.keys() - _EXECUTOR):
        raise TypeError(f"LLM got an unexpected keyword argument {unknown[0]!r}")
    config = ExecutorConfig(**settings, **limits)
    _overlay(config, runtime)
    if build.get("target") == "tensorrt":  # which compiles for its limits
        build |= limits
    if translation.notice:
        show_notice(translation.notice)
    return LlmOptions(build, stored, chat, config)


def _overlay(config: Options, changes: Options, default: Options | None = None) -> None:
    """Sets the fields in which `changes` differs from a new one."""
    for name, unset in vars(default or ExecutorConfig()).items():
        if isinstance(unset, Options):
            _overlay(getattr(config, name), getattr(changes, name), unset)
        elif getattr(changes, name) != unset:
            setattr(config, name, getattr(changes, name))
