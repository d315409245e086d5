"""How an executor is set up. Fields come in TensorRT-LLM's positional order."""

import enum
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from trtstack._executor import CapacitySchedulerPolicy, ContextChunkingPolicy, Profiler
from trtstack.executor.adapters import PeftCacheConfig
from trtstack.executor.guided_decoding import GuidedDecodingConfig
from trtstack.executor.options import Options, foreign, optional_part, python_only
from trtstack.executor.processors import LogitsPostProcessorConfig


class ModelType(enum.Enum):
    DECODER_ONLY = 0
    ENCODER_ONLY = 1  # refused
    ENCODER_DECODER = 2  # refused


class BatchingType(enum.Enum):
    STATIC = 0  # the same as CapacitySchedulerPolicy.STATIC_BATCH
    INFLIGHT = 1


@dataclass
class SchedulerConfig(Options):
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION
    context_chunking_policy: ContextChunkingPolicy | None = None  # None: first come, first served
    dynamic_batch_config: object = foreign(None)


@dataclass
class KvCacheConfig(Options):
    """With both `max_tokens` and `free_gpu_memory_fraction` set, the smaller pool wins."""

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    max_attention_window: Sequence[int] | None = python_only(None)  # none may narrow the model's
    sink_token_length: int | None = foreign(None)
    free_gpu_memory_fraction: float | None = None
    host_cache_size: int | None = None  # bytes of host memory for blocks that leave the pool
    onboard_blocks: bool = foreign(True)
    cross_kv_cache_fraction: float | None = foreign(None)
    secondary_offload_min_priority: int | None = foreign(None)
    event_buffer_max_size: int = 0  # events kept for `Executor.get_kv_cache_event_manager()`
    _: KW_ONLY
    # True lets callers who share a `cache_salt` confirm each other's tokens one at a time.
    enable_partial_reuse: bool = False
    copy_on_partial_reuse: bool = foreign(True)
    use_uvm: bool = foreign(False)

    # Not in TensorRT-LLM: bytes for snapshots of a hybrid model's recurrent state.
    state_cache_size: int | None = None

    # Not in TensorRT-LLM: the tiers below host memory.
    disk_cache_path: str | os.PathLike[str] | None = None
    disk_cache_size: int | None = None  # bytes; None: the folder's limit, or 16 GiB
    shrink_disk_cache: bool = False  # lets disk_cache_size lower the folder's limit
    store_url: str | None = field(default=None, repr=False)  # it may hold a password
    store_ttl_s: int | None = None  # of a stored block; None: an hour

    def _check(self, name: str, value: object) -> None:
        if name == "store_url" and not isinstance(value, str):  # no message may quote it
            raise TypeError(f"KvCacheConfig.store_url must be a str, not {type(value).__name__}")


@dataclass(kw_only=True)
class SpeculativeConfig(Options):
    """Speculation changes how soon tokens come, never which."""

    # A smaller engine with the same vocabulary. None: the engine's own head drafts, or else
    # drafts are looked up in the context.
    draft_engine: str | os.PathLike[str] | None = None
    max_draft_len: int = 8  # 0 turns speculation off
    adaptive: bool = True  # False: draft max_draft_len tokens wherever possible, even at a loss
    use_draft_head: bool | None = None  # None: if there is one, and no draft_engine


@dataclass
class ExecutorConfig(Options):
    """Limits left at None are the engine's, or follow the card; others may be higher or lower."""

    max_beam_width: int | None = None  # None: as many beams as a batch holds
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    enable_chunked_context: bool = True
    # Under either value, log-probabilities are the model's log-softmax over the vocabulary.
    normalize_log_probs: bool = python_only(True)
    iter_stats_max_iterations: int = 1000
    request_stats_max_iterations: int = 0
    batching_type: BatchingType = python_only(BatchingType.INFLIGHT)
    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    parallel_config: object = foreign(None)
    _: KW_ONLY
    logits_post_processor_config: LogitsPostProcessorConfig | None = optional_part(
        LogitsPostProcessorConfig
    )
    peft_cache_config: PeftCacheConfig | None = optional_part(PeftCacheConfig)
    decoding_config: object = foreign(None)
    # None: the engine's own tokenizer and EOS ids.
    guided_decoding_config: GuidedDecodingConfig | None = optional_part(GuidedDecodingConfig)
    gpu_weights_percent: float = foreign(1.0)
    max_queue_size: int | None = None
    # Requests may ask for generation logits under either value.
    gather_generation_logits: bool = python_only(False)
    extended_runtime_perf_knob_config: object = foreign(None)
    enable_trt_overlap: bool = foreign(False)
    use_gpu_direct_storage: bool = foreign(False)
    max_seq_idle_microseconds: int | None = foreign(None)
    recv_poll_period_ms: int = foreign(0)
    debug_config: object = foreign(None)
    spec_dec_config: object = foreign(None)
    cache_transceiver_config: object = foreign(None)

    # Not in TensorRT-LLM.
    max_seq_len: int | None = None
    num_threads: int | None = None  # cpu target; None: every core that this process may use
    speculative_config: SpeculativeConfig | None = optional_part(SpeculativeConfig)
    profiler: Profiler | None = None  # times every operation, as for `trtstack bench --profile`

    def _check(self, name: str, value: object) -> None:
        if name == "batching_type" and not isinstance(value, BatchingType):
            raise TypeError(f"ExecutorConfig.batching_type must be a BatchingType, not {value!r}")

    def _to_native(self) -> dict[str, Any]:
        fields = super()._to_native()
        if self.batching_type is BatchingType.STATIC:
            policy = CapacitySchedulerPolicy.STATIC_BATCH
            fields["scheduler_config"]["capacity_scheduler_policy"] = policy
        return fields


@dataclass(frozen=True)
class ExecutorLimits:
    """What a running executor enforces."""

    vocab_size: int
    max_seq_len: int  # prompt plus output; never more than the KV pool can hold
    max_batch_size: int
    max_num_tokens: int
    max_beam_width: int
