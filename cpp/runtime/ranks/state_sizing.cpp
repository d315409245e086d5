#include "runtime/ranks/state_sizing.h"

#include <algorithm>
#include <stdexcept>

#include "support/message.h"

namespace trtstack {
namespace {

// Each may take one part in this many of the caches' memory.
constexpr std::size_t kRunningPart = 3;
constexpr std::size_t kSnapshotPart = 6;
constexpr std::size_t kMostDefaultSnapshots = 1024;
// A chat needs this many, and gets them even beyond a CPU's default.
constexpr std::size_t kFewestDefaultSnapshots = 8;

std::size_t snapshots_within(std::size_t bytes, const Engine& engine, std::size_t most) {
  std::size_t each = 0;
  for (const Plan& plan : engine.plans) each += plan.state_bytes;
  if (bytes > 0 && bytes < each) {
    throw std::invalid_argument(
        message("state_cache_size is ", bytes, " bytes, but one snapshot needs ", each));
  }
  if (bytes / each > most) {
    throw std::invalid_argument(message("state_cache_size is ", mebibytes(bytes),
                                        ", but there is room for only ", mebibytes(most * each),
                                        " beside the running sequences' state and the KV cache"));
  }
  return std::min<std::size_t>(bytes / each, kMaxKvBlocks);
}

}  // namespace

StatePoolInfo take_state_pool(const Engine& engine, const KvCacheConfig& config,
                              const StepLimits& limits, std::span<KvRoom> rooms) {
  if (engine.plans.front().state_bytes == 0) {
    if (!config.state_cache_size) return {};
    throw std::invalid_argument("state_cache_size is for a model with recurrent layers");
  }
  const double fraction = cache_memory_fraction(config);
  std::size_t fitting = SIZE_MAX;  // slots, if they had all of the caches' memory
  std::size_t usual = kMostDefaultSnapshots;
  for (std::size_t rank = 0; rank < rooms.size(); ++rank) {
    const std::size_t each = engine.plans[rank].state_bytes;
    const KvRoom& room = rooms[rank];
    const auto budget = static_cast<std::size_t>(static_cast<double>(room.free_bytes) * fraction);
    if (budget < 2 * each) {
      throw std::runtime_error(
          message("there is no room for the recurrent state: a sequence needs ", mebibytes(each),
                  ", and the caches may use ", mebibytes(budget),
                  ". Raise free_gpu_memory_fraction, or build with a smaller --qformat."));
    }
    fitting = std::min(fitting, budget / each);
    if (room.grows_on_use && !config.free_gpu_memory_fraction) {
      usual = std::min(usual, std::max(room.default_bytes / 2 / each, kFewestDefaultSnapshots));
    }
  }

  // Every sequence and every snapshot has a block of its own.
  std::size_t blocks = kMaxKvBlocks;
  if (config.max_tokens) blocks = (*config.max_tokens - 1) / limits.tokens_per_block + 1;
  const std::size_t running = std::clamp<std::size_t>(
      fitting / kRunningPart, 1, std::min<std::size_t>(limits.max_slices, blocks));
  const std::size_t snapshots =
      config.state_cache_size
          ? snapshots_within(*config.state_cache_size, engine, fitting - running - 1)
          : std::min({fitting / kSnapshotPart, usual, blocks});

  for (std::size_t rank = 0; rank < rooms.size(); ++rank) {
    const auto bytes = static_cast<double>((running + snapshots) * engine.plans[rank].state_bytes);
    rooms[rank].free_bytes -= static_cast<std::size_t>(bytes / fraction);
  }
  return {static_cast<std::int32_t>(running), static_cast<std::int32_t>(snapshots)};
}

}  // namespace trtstack
