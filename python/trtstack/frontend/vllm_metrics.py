"""An engine's metrics under vLLM's names, which dashboards, autoscalers and gateways read."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from trtstack.executor import KvCacheStats

# Ours, and theirs. A second name is that of vLLM's earlier releases.
_NAMES = {
    "requests_running": ("num_requests_running",),
    "requests_waiting": ("num_requests_waiting",),
    "kv_usage_ratio": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    "preemptions": ("num_preemptions",),
    "prompt_tokens": ("prompt_tokens", "prefix_cache_queries"),
    "cached_tokens": ("prefix_cache_hits",),
    "generated_tokens": ("generation_tokens",),
    "sequences": ("request_success",),
    "draft_tokens": ("spec_decode_num_draft_tokens",),
    "accepted_draft_tokens": ("spec_decode_num_accepted_tokens",),
    "time_to_first_token_seconds": ("time_to_first_token_seconds",),
    "inter_token_latency_seconds": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    "request_duration_seconds": ("e2e_request_latency_seconds",),
    "queue_time_seconds": ("request_queue_time_seconds",),
    "prefill_time_seconds": ("request_prefill_time_seconds",),
    "decode_time_seconds": ("request_decode_time_seconds",),
    "prompt_length": ("request_prompt_tokens",),
    "output_length": ("request_generation_tokens",),
}
_LABELS = {"finish_reason": "finished_reason"}


def as_vllm(families: Iterable[Metric], kv: KvCacheStats | None) -> Iterator[Metric]:
    """The caller adds the model's label."""
    for family in families:
        for name in _NAMES.get(family.name.removeprefix("trtstack_"), ()):
            renamed = Metric(f"vllm:{name}", family.documentation, family.type)
            for sample in family.samples:
                labels = {_LABELS.get(label, label): text for label, text in sample.labels.items()}
                suffix = sample.name.removeprefix(family.name)
                renamed.add_sample(renamed.name + suffix, labels, sample.value)
            yield renamed
    if kv is None:
        return
    sizes = {"block_size": kv.tokens_per_block, "num_gpu_blocks": kv.max_num_blocks}
    info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's size", labels=list(sizes))
    info.add_metric([str(size) for size in sizes.values()], 1)
    yield info
