// How many blocks each KV pool gets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "trtstack/config.h"

namespace trtstack {

struct KvBudget {
  std::size_t bytes_per_block = 0;  // over all groups
  std::int32_t tokens_per_block = 0;
  std::int32_t max_seq_len = 0;   // the default pool grows to hold this, memory allowing
  std::size_t free_bytes = 0;     // of the device, with everything else loaded
  std::size_t default_bytes = 0;  // the device's choice where the user has set no limit
};

// At least one, not counting the null block. Throws std::invalid_argument for a bad config, and
// std::runtime_error with the numbers when no block fits.
std::int32_t count_kv_blocks(const KvCacheConfig& config, const KvBudget& budget);

}  // namespace trtstack
