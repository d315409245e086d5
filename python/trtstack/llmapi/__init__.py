"""Replaces `tensorrt_llm.llmapi`.

Its `LLM` and `SamplingParams` are those of `trtstack`, with TensorRT-LLM's defaults for vLLM's.
"""

import json
from typing import Any

from trtstack import llm
from trtstack.executor import (
    BatchingType,
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    SchedulerConfig,
)
from trtstack.llm import CompletionOutput, RequestError, RequestOutput, StructuredOutputsParams
from trtstack.llmapi import configs
from trtstack.llmapi.configs import (
    BuildConfig,
    CalibConfig,
    KvCacheConfig,
    PluginConfig,
    QuantAlgo,
    QuantConfig,
)

__all__ = [
    "LLM",
    "BatchingType",
    "BuildConfig",
    "CalibConfig",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ContextChunkingPolicy",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "PluginConfig",
    "QuantAlgo",
    "QuantConfig",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SchedulerConfig",
    "StructuredOutputsParams",
]

GuidedDecodingParams = StructuredOutputsParams


class SamplingParams(llm.SamplingParams):
    """32 tokens, greedy unless a temperature, `top_k` or `top_p` is given."""

    def __init__(self, **given: Any) -> None:
        unset = dict.fromkeys(["temperature", "top_k", "top_p"])
        super().__init__(**{"max_tokens": 32, **unset, **given})


class LLM(llm.LLM):
    _streams_by_default = False

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams()

    def get_stats(self, timeout: float | None = None) -> list[Any]:
        """As dicts, with TensorRT-LLM's keys."""
        return [json.loads(step.to_json_str()) for step in super().get_stats()]


def __getattr__(name: str) -> type:
    if name not in configs.OTHERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return configs.OTHERS[name]
