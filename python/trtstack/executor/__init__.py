"""Runs an engine on token ids. Replaces `tensorrt_llm.bindings.executor`."""

from typing import TYPE_CHECKING

from trtstack._executor import (
    MAX_GUIDE_BYTES,
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    ErrorKind,
    FinishReason,
    KvTransfer,
    Profiler,
    QueueFullError,
    RequestStage,
)
from trtstack.compat import modules
from trtstack.executor import kv_cache
from trtstack.executor.adapters import LoraConfig, PeftCacheConfig
from trtstack.executor.config import (
    BatchingType,
    ExecutorConfig,
    ExecutorLimits,
    KvCacheConfig,
    ModelType,
    SchedulerConfig,
    SpeculativeConfig,
)
from trtstack.executor.executor import Executor
from trtstack.executor.guided_decoding import GuidedDecodingConfig, GuidedDecodingParams
from trtstack.executor.processors import LogitsPostProcessorConfig
from trtstack.executor.request import Image, OutputConfig, Request, SamplingConfig
from trtstack.executor.response import (
    KvCacheMetrics,
    RequestPerfMetrics,
    Response,
    Result,
    SpeculativeDecodingMetrics,
    TimingMetrics,
)
from trtstack.executor.scored_tokens import ScoredToken, ScoredTokens
from trtstack.executor.stats import (
    InflightBatchingStats,
    IterationStats,
    KvCacheStats,
    KvTierStats,
    PeftCacheStats,
    RequestStats,
    RequestStatsPerIteration,
    SpecDecodingStats,
)

__all__ = [
    "MAX_GUIDE_BYTES",
    "BatchingType",
    "CapacitySchedulerPolicy",
    "ContextChunkingPolicy",
    "ErrorKind",
    "Executor",
    "ExecutorConfig",
    "ExecutorLimits",
    "FinishReason",
    "GuidedDecodingConfig",
    "GuidedDecodingParams",
    "Image",
    "InflightBatchingStats",
    "IterationStats",
    "KvCacheConfig",
    "KvCacheMetrics",
    "KvCacheStats",
    "KvTierStats",
    "KvTransfer",
    "LogitsPostProcessorConfig",
    "LoraConfig",
    "ModelType",
    "OutputConfig",
    "PeftCacheConfig",
    "PeftCacheStats",
    "Profiler",
    "QueueFullError",
    "Request",
    "RequestPerfMetrics",
    "RequestStage",
    "RequestStats",
    "RequestStatsPerIteration",
    "Response",
    "Result",
    "SamplingConfig",
    "SchedulerConfig",
    "ScoredToken",
    "ScoredTokens",
    "SpecDecodingStats",
    "SpeculativeConfig",
    "SpeculativeDecodingMetrics",
    "TimingMetrics",
    "kv_cache",
]

_UNSUPPORTED_CLASSES = {
    "CommunicationMode",
    "CommunicationType",
    "DecodingConfig",
    "ExternalDraftTokensConfig",
    "KvCacheRetentionConfig",
    "OrchestratorConfig",
    "ParallelConfig",
    "PromptTuningConfig",
}

if not TYPE_CHECKING:  # a type checker would take any name for valid

    def __getattr__(name):
        if name in modules.FROM_EXECUTOR:
            return modules.resolve(modules.FROM_EXECUTOR[name])
        if name in _UNSUPPORTED_CLASSES:
            raise AttributeError(f"TensorRT-LLM's {name} is not supported by trtstack")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
