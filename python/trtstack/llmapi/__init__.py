"""Replaces `tensorrt_llm.llmapi`.

Its `LLM` and `SamplingParams` are those of `trtstack`, with TensorRT-LLM's defaults for vLLM's.
"""

import json
from dataclasses import dataclass
from typing import Any

from trtstack import llm
from trtstack.compat.request_options import SAMPLING_OPTIONS, also_takes
from trtstack.executor import (
    BatchingType,
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    PeftCacheConfig,
    SchedulerConfig,
)
from trtstack.executor.processors import BatchedLogitsProcessor, LogitsProcessor
from trtstack.llm import (
    CompletionOutput,
    LoRARequest,
    RequestError,
    RequestOutput,
    StructuredOutputsParams,
)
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
    "BatchedLogitsProcessor",
    "BatchingType",
    "BuildConfig",
    "CalibConfig",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ContextChunkingPolicy",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "LogitsProcessor",
    "PeftCacheConfig",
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
TextPrompt = TokensPrompt = dict


@also_takes(SAMPLING_OPTIONS)
@dataclass(kw_only=True, slots=True)
class SamplingParams(llm.SamplingParams):
    """32 tokens, greedy unless `top_k`, `top_p` or a temperature other than 1 is given."""

    max_tokens: int | None = 32
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None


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
