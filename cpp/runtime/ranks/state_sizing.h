// How many slots a model's recurrent state gets. It is arithmetic alone: no device is touched.
#pragma once

#include <span>

#include "runtime/ranks/kv_sizing.h"

namespace trtstack {

// Takes the slots' memory out of `rooms`, which has an entry for each rank, so that they and the KV
// pools together keep to the caches' fraction. Throws std::invalid_argument for a state_cache_size
// that cannot be honoured, and std::runtime_error when no slot fits.
StatePoolInfo take_state_pool(const Engine& engine, const KvCacheConfig& config,
                              const StepLimits& limits, std::span<KvRoom> rooms);

}  // namespace trtstack
