// The sizes that an engine would get on cards that are only described. No device is touched.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

#include "runtime/ranks/kv_sizing.h"

namespace trtstack {

struct Forecast {
  StepLimits limits;
  std::vector<std::size_t> step_bytes;  // [rank]
  StatePoolInfo states;
  KvSizes kv;
};

// Takes PlanRunner's steps, with a room for each rank. The engine's weights are never read. Throws
// what opening it would, and std::runtime_error if a rank's weights and buffers exceed its room.
Forecast forecast_sizes(const std::filesystem::path& directory, const ExecutorConfig& config,
                        std::span<const StepRoom> rooms);

}  // namespace trtstack
