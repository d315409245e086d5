// How many blocks each KV pool gets. It is arithmetic alone: no device is touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/ranks/device.h"
#include "trtstack/config.h"

namespace trtstack {

// Keeps a pool's token count within 32 bits, and the host's tables small for tiny models.
inline constexpr std::int32_t kMaxKvBlocks = 1U << 20U;

// A rank's device, with everything but the pools loaded.
struct KvRoom {
  std::size_t free_bytes = 0;
  std::size_t default_bytes = 0;  // its choice where the user has set no limit
  bool grows_on_use = false;
};

struct KvSizes {
  std::vector<std::int32_t> blocks;       // [KV group]: at least one, not counting the null block
  std::vector<std::int32_t> kept_blocks;  // of those, how many old prompts may fill
  std::int32_t max_seq_len = 0;           // that of the limits, or less if the pools hold no more
};

// The part of a device's free memory that the caches may take. Throws std::invalid_argument for a
// bad config.
double cache_memory_fraction(const KvCacheConfig& config);

// `rooms` has an entry for each rank. Throws std::invalid_argument for a bad config, or a
// max_seq_len that the user gave and the pools cannot hold, and std::runtime_error with the numbers
// when no block fits.
KvSizes size_kv_pools(const Engine& engine, const ExecutorConfig& config, const StepLimits& limits,
                      std::span<const KvRoom> rooms);

}  // namespace trtstack
