// How an executor is set up.
#pragma once

#include <cstdint>
#include <optional>

namespace trtstack {

enum class CapacitySchedulerPolicy : std::uint8_t {
  kGuaranteedNoEvict,  // starts only what can run to its end
  kMaxUtilization,     // starts what fits now, and pauses work when the pool runs out
  kStaticBatch,        // starts a batch only once the previous one has ended
};

enum class ContextChunkingPolicy : std::uint8_t { kFirstComeFirstServed, kEqualProgress };

struct SchedulerConfig {
  CapacitySchedulerPolicy capacity_scheduler_policy = CapacitySchedulerPolicy::kGuaranteedNoEvict;
  ContextChunkingPolicy context_chunking_policy = ContextChunkingPolicy::kFirstComeFirstServed;
};

// With both size limits set, the smaller wins.
struct KvCacheConfig {
  bool enable_block_reuse = true;
  bool enable_partial_reuse = true;
  std::optional<std::int64_t> max_tokens;
  std::optional<float> free_gpu_memory_fraction;  // of the target's memory left after loading
};

// Unset limits take the engine's values; set ones may be higher or lower.
struct ExecutorConfig {
  SchedulerConfig scheduler_config;
  KvCacheConfig kv_cache_config;
  bool enable_chunked_context = true;
  std::optional<std::int32_t> max_batch_size;
  std::optional<std::int32_t> max_num_tokens;
  std::optional<std::int32_t> max_seq_len;
  std::optional<std::int32_t> max_queue_size;  // requests waiting to start; unset or 0: any
  std::optional<std::int32_t> num_threads;     // cpu target; unset: every core that we may use
  std::int32_t iter_stats_max_iterations = 1000;
  std::int32_t request_stats_max_iterations = 0;
};

// The limits that a running executor enforces.
struct ExecutorLimits {
  std::int32_t vocab_size = 0;
  std::int32_t max_seq_len = 0;  // prompt plus output; never more than the KV pool can hold
  std::int32_t max_batch_size = 0;
  std::int32_t max_num_tokens = 0;
};

}  // namespace trtstack
