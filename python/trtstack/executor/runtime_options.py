"""How a front end runs its engine. The messages name the flags that set the fields."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from trtstack import executor


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Plain values, so that `dataclasses.asdict` of one can travel as JSON. None: the default."""

    max_batch_size: int | None = None
    max_num_tokens: int | None = None
    max_seq_len: int | None = None
    max_beam_width: int | None = None
    threads: int | None = None
    scheduler_policy: str | None = None
    kv_cache_tokens: int | None = None
    kv_cache_fraction: float | None = None
    kv_reuse: bool = True
    state_cache_size: int | None = None
    host_cache_size: int | None = None
    disk_cache: str | None = None
    disk_cache_size: int | None = None
    shrink_disk_cache: bool = False
    kv_store: str | None = dataclasses.field(default=None, repr=False)  # it may hold a password
    kv_store_ttl: int | None = None
    speculate_ngram: bool = False
    draft_engine: str | None = None
    max_draft_len: int | None = None
    lora_host_cache_size: int | None = None
    lora_cache_size: int | None = None
    lora_cache_fraction: float | None = None
    max_attention_window: list[int] | None = None

    def __post_init__(self) -> None:
        if self.disk_cache_size is not None and self.disk_cache is None:
            raise ValueError("--disk-cache-size needs --disk-cache")
        if self.shrink_disk_cache and self.disk_cache_size is None:
            raise ValueError("--shrink-disk-cache needs --disk-cache-size")
        if self.kv_store_ttl is not None and self.kv_store is None:
            raise ValueError("--kv-store-ttl needs --kv-store")
        if self.speculate_ngram and self.draft_engine is not None:
            raise ValueError("give --speculate-ngram or --draft-engine, not both")

    def llm_keywords(self) -> dict[str, Any]:
        """For `LLM`, or for `ExecutorConfig`."""
        keywords: dict[str, Any] = {
            "max_batch_size": self.max_batch_size,
            "max_num_tokens": self.max_num_tokens,
            "max_seq_len": self.max_seq_len,
            "max_beam_width": self.max_beam_width,
            "num_threads": self.threads,
            "kv_cache_config": executor.KvCacheConfig(
                enable_block_reuse=self.kv_reuse,
                max_tokens=self.kv_cache_tokens,
                max_attention_window=self.max_attention_window,
                free_gpu_memory_fraction=self.kv_cache_fraction,
                state_cache_size=self.state_cache_size,
                host_cache_size=self.host_cache_size,
                disk_cache_path=self.disk_cache,
                disk_cache_size=self.disk_cache_size,
                shrink_disk_cache=self.shrink_disk_cache,
                store_url=self.kv_store,
                store_ttl_s=self.kv_store_ttl,
            ),
        }
        adapters = executor.PeftCacheConfig(
            host_cache_size=self.lora_host_cache_size,
            device_cache_size=self.lora_cache_size,
            device_cache_percent=self.lora_cache_fraction,
        )
        if adapters != executor.PeftCacheConfig():
            keywords["peft_cache_config"] = adapters
        if self.scheduler_policy is not None:
            policy = executor.CapacitySchedulerPolicy[self.scheduler_policy.upper()]
            keywords["scheduler_config"] = executor.SchedulerConfig(policy)
        if self._names_drafter or self.max_draft_len is not None:
            config = executor.SpeculativeConfig(
                draft_engine=self.draft_engine, use_draft_head=not self._names_drafter
            )
            if self.max_draft_len is not None:
                config.max_draft_len = self.max_draft_len
            keywords["speculative_config"] = config
        return keywords

    @property
    def _names_drafter(self) -> bool:
        return self.speculate_ngram or self.draft_engine is not None
