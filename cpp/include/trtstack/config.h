// How an executor is set up.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "trtstack/request.h"

namespace trtstack {

class Profiler;

enum class CapacitySchedulerPolicy : std::uint8_t {
  kGuaranteedNoEvict,  // starts only what can run to its end
  kMaxUtilization,     // starts what fits now, and pauses work when the pool runs out
  kStaticBatch,        // starts a batch only once the previous one has ended
};

enum class ContextChunkingPolicy : std::uint8_t { kFirstComeFirstServed, kEqualProgress };

struct SchedulerConfig {
  CapacitySchedulerPolicy capacity_scheduler_policy = CapacitySchedulerPolicy::kMaxUtilization;
  ContextChunkingPolicy context_chunking_policy = ContextChunkingPolicy::kFirstComeFirstServed;
};

// With both size limits set, the smaller wins.
struct KvCacheConfig {
  bool enable_block_reuse = true;
  // On, it lets callers who share a cache_salt confirm each other's tokens one at a time.
  bool enable_partial_reuse = false;
  std::optional<std::int64_t> max_tokens;
  std::optional<float> free_gpu_memory_fraction;  // of the target's memory left after loading
  // Bytes for snapshots of a hybrid model's recurrent state, which prefix caching and speculation
  // need. Unset: a part of the cache's memory.
  std::optional<std::size_t> state_cache_size;
  std::int32_t event_buffer_max_size = 0;  // events kept for get_latest_kv_cache_events()

  // Tiers below the pool. Each is off unless its size, path or URL is set.
  std::optional<std::size_t> host_cache_size;  // bytes
  std::optional<std::filesystem::path> disk_cache_path;
  std::optional<std::size_t> disk_cache_size;     // bytes; unset: the folder's limit, or 16 GiB
  bool shrink_disk_cache = false;                 // lets disk_cache_size lower the folder's limit
  std::optional<std::string> store_url;           // such as redis://127.0.0.1:6379
  std::optional<std::chrono::seconds> store_ttl;  // of a stored block; unset: an hour
};

// What requests with GuidedDecodingParams need.
struct GuidedDecodingConfig {
  std::filesystem::path library;         // a shared library with llguidance's C API
  std::filesystem::path tokenizer_file;  // a tokenizer.json; unused if tokenizer_str is set
  std::string tokenizer_str;             // the text of one
  Tokens stop_token_ids;                 // the model's EOS ids, for a request with no end_ids
};

// Speculation changes how soon tokens come, never which. An engine with a draft head speculates by
// these defaults when it is given no such config.
struct SpeculativeConfig {
  // A smaller engine with the same vocabulary. Unset: the engine's own head drafts, or else drafts
  // are looked up in the context.
  std::optional<std::filesystem::path> draft_engine;
  std::int32_t max_draft_len = 8;  // 0 turns speculation off
  bool adaptive = true;  // false: draft max_draft_len tokens wherever possible, even at a loss
  std::optional<bool> use_draft_head;  // unset: if there is one, and no draft_engine
};

// Unset limits are the engine's, or follow the card where it has none; set ones may be any size.
struct ExecutorConfig {
  SchedulerConfig scheduler_config;
  KvCacheConfig kv_cache_config;
  std::optional<GuidedDecodingConfig> guided_decoding_config;
  std::optional<SpeculativeConfig> speculative_config;
  LogitsPostProcessorConfig logits_post_processor_config;
  std::optional<std::int32_t> max_beam_width;  // unset: as many beams as a batch holds
  bool enable_chunked_context = true;
  std::optional<std::int32_t> max_batch_size;
  std::optional<std::int32_t> max_num_tokens;
  std::optional<std::int32_t> max_seq_len;
  std::optional<std::int32_t> max_queue_size;  // sequences waiting to start; unset or 0: any
  std::optional<std::int32_t> num_threads;     // cpu target; unset: every core that we may use
  std::int32_t iter_stats_max_iterations = 1000;
  std::int32_t request_stats_max_iterations = 0;
  std::shared_ptr<Profiler> profiler;  // null: no operation is timed
  PeftCacheConfig peft_cache_config;
};

// The limits that a running executor enforces.
struct ExecutorLimits {
  std::int32_t vocab_size = 0;
  std::int32_t max_seq_len = 0;  // prompt plus output; never more than the KV pool can hold
  std::int32_t max_batch_size = 0;
  std::int32_t max_num_tokens = 0;
  std::int32_t max_beam_width = 0;
};

}  // namespace trtstack
