// How many blocks each KV pool gets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/device.h"
#include "trtstack/config.h"

namespace trtstack {

// Keeps a pool's token count within 32 bits, and the host's tables small for tiny models.
inline constexpr std::int32_t kMaxKvBlocks = 1U << 20U;

struct PoolDemand {
  std::size_t bytes_per_block = 0;
  std::int32_t most_blocks = kMaxKvBlocks;  // memory past this is better spent on other pools
};

// The most blocks of a windowed group that this many running sequences hold at once.
std::int64_t windowed_blocks(std::int32_t window, std::int32_t sequences, const StepLimits& limits);

// Beside a group that attends to everything, a windowed one asks for twice what a full batch
// holds: the other half keeps the ends of cached prefixes.
std::vector<PoolDemand> pool_demands(std::span<const KvGroup> groups, const StepLimits& limits);

struct KvBudget {
  std::vector<PoolDemand> pools;
  std::int32_t tokens_per_block = 0;
  std::int32_t max_seq_len = 0;   // the default pool grows to hold this, memory allowing
  std::size_t free_bytes = 0;     // of the device, with everything else loaded
  std::size_t default_bytes = 0;  // the device's choice where the user has set no limit
};

// The blocks for each pool whose most_blocks is no lower: at least one, not counting the null
// block. Throws std::invalid_argument for a bad config, and std::runtime_error with the numbers
// when no block fits.
std::int32_t count_kv_blocks(const KvCacheConfig& config, const KvBudget& budget);

}  // namespace trtstack
