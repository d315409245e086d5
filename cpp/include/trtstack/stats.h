// Statistics, with TensorRT-LLM's field names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "trtstack/request.h"

namespace trtstack {

struct KvCacheStats {
  std::int64_t max_num_blocks = 0;
  std::int64_t free_num_blocks = 0;  // includes cached blocks that no request holds
  std::int64_t used_num_blocks = 0;
  std::int32_t tokens_per_block = 0;
  // Totals since the executor started.
  std::int64_t alloc_total_blocks = 0;
  std::int64_t alloc_new_blocks = 0;
  std::int64_t reused_blocks = 0;
  std::int64_t missed_blocks = 0;
  float cache_hit_rate = 0;
  // Of a hybrid model's recurrent state: for running sequences and for snapshots together.
  std::int32_t max_num_state_slots = 0;
  std::int32_t used_num_state_slots = 0;  // that requests hold
  std::int32_t num_state_snapshots = 0;   // that a later request could start from
};

struct InflightBatchingStats {
  std::int32_t num_scheduled_requests = 0;
  std::int32_t num_context_requests = 0;
  std::int32_t num_gen_requests = 0;
  std::int32_t num_paused_requests = 0;
  std::int32_t num_ctx_tokens = 0;
  float avg_num_decoded_tokens_per_iter = 0;
};

// One tier below the pool. All but the sizes are totals since the executor started.
struct KvTierStats {
  std::string name;  // "host", "disk" or "store"
  std::int64_t used_bytes = 0;
  std::int64_t max_bytes = 0;  // 0 for a store, which keeps its own limit
  std::int64_t hit_blocks = 0;
  std::int64_t missed_blocks = 0;
  std::int64_t written_blocks = 0;
  std::int64_t damaged_blocks = 0;
  std::int64_t errors = 0;
};

// Totals since the executor started.
struct SpecDecodingStats {
  std::int64_t num_draft_tokens = 0;
  std::int64_t num_accepted_tokens = 0;
};

// The adapters' two caches. The device's sizes are a rank's, and 0 until the first adapter comes.
struct PeftCacheStats {
  std::size_t host_bytes = 0;
  std::size_t max_host_bytes = 0;
  std::size_t device_bytes = 0;
  std::size_t max_device_bytes = 0;
  // Totals since the executor started.
  std::int64_t num_loads = 0;
  std::int64_t num_uploads = 0;
};

// The state after one iteration, once its finished requests have released their blocks.
struct IterationStats {
  std::string timestamp;
  std::uint64_t iter = 0;
  double iter_latency_ms = 0;
  std::int32_t num_active_requests = 0;
  std::int32_t num_queued_requests = 0;
  std::int32_t num_completed_requests = 0;
  std::int32_t max_num_active_requests = 0;
  std::size_t gpu_mem_usage = 0;
  std::size_t cpu_mem_usage = 0;
  std::size_t pinned_mem_usage = 0;
  KvCacheStats kv_cache_stats;
  InflightBatchingStats inflight_batching_stats;
  std::vector<KvTierStats> kv_tier_stats;
  SpecDecodingStats spec_decoding_stats;
  PeftCacheStats peft_cache_stats;
};

enum class RequestStage : std::uint8_t {
  kQueued,
  kContextInProgress,
  kGenerationInProgress,
  kGenerationComplete,
};

struct RequestStats {
  RequestId id = 0;
  RequestStage stage = RequestStage::kQueued;
  std::int32_t context_prefill_position = 0;
  std::int32_t num_generated_tokens = 0;
  bool scheduled = false;
  bool paused = false;
};

struct RequestStatsPerIteration {
  std::uint64_t iter = 0;
  std::vector<RequestStats> request_stats;
};

}  // namespace trtstack
