#include "runtime/ranks/forecast.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/ranks/state_sizing.h"
#include "runtime/ranks/step_sizing.h"
#include "support/message.h"

namespace trtstack {

Forecast forecast_sizes(const std::filesystem::path& directory, const ExecutorConfig& config,
                        std::span<const StepRoom> rooms) {
  const Engine engine = open_engine(directory);
  if (rooms.size() != engine.plans.size()) throw std::invalid_argument("each rank needs a room");
  Forecast forecast{.limits = choose_step_limits(engine, config, rooms)};
  std::vector<KvRoom> left;
  for (const Plan& plan : engine.plans) {
    const StepRoom& room = rooms[plan.rank];
    const std::size_t weights = engine.files[plan.rank].constants.size();
    std::size_t buffers = step_bytes(engine, plan.rank, room, forecast.limits);
    if (plan.vision != nullptr) {
      const StepLimits limits = tower_limits(plan.vision->tower.value(), forecast.limits);
      buffers += arena_rows(limits) * plan.vision->arena_bytes_per_row;
    }
    if (weights + buffers > room.free_bytes) {
      throw std::runtime_error(message(
          "the weights leave ", mebibytes(room.free_bytes - std::min(room.free_bytes, weights)),
          ", and a step's buffers need ", mebibytes(buffers)));
    }
    forecast.step_bytes.push_back(buffers);
    const std::size_t free = room.free_bytes - weights - buffers;
    left.push_back({.free_bytes = free, .default_bytes = free});
  }
  forecast.states = take_state_pool(engine, config.kv_cache_config, forecast.limits, left);
  forecast.kv = size_kv_pools(engine, config, forecast.limits, left);
  return forecast;
}

}  // namespace trtstack
