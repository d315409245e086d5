#include "runtime/kv_sizing.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/arithmetic.h"
#include "runtime/message.h"

namespace trtstack {
namespace {

constexpr float kDefaultMemoryFraction = 0.9F;

std::size_t bytes_for(const KvBudget& budget, std::int32_t blocks) {
  std::size_t bytes = 0;
  for (const PoolDemand& pool : budget.pools) {
    bytes += pool.bytes_per_block * (std::min(blocks, pool.most_blocks) + 1);  // and the null block
  }
  return bytes;
}

// 0 if none fits.
std::int32_t blocks_in(const KvBudget& budget, std::size_t bytes) {
  std::int32_t blocks = 0;
  for (std::int32_t more = kMaxKvBlocks; more > 0 && blocks < kMaxKvBlocks; more /= 2) {
    if (bytes_for(budget, blocks + more) <= bytes) blocks += more;
  }
  return blocks;
}

}  // namespace

// A window seldom starts on a block's boundary, and a copied block's source is held for a step.
// Blocks are released only when a step is collected, and two steps may be in flight.
std::int64_t windowed_blocks(std::int32_t window, std::int32_t sequences,
                             const StepLimits& limits) {
  const auto blocks_for = [&](std::int64_t tokens) {
    return ceil_div(tokens, limits.tokens_per_block);
  };
  return sequences * (blocks_for(window) + 2) + 2 * blocks_for(limits.max_tokens);
}

std::vector<PoolDemand> pool_demands(std::span<const KvGroup> groups, const StepLimits& limits) {
  const bool has_full_group =
      std::ranges::any_of(groups, [](const KvGroup& group) { return !group.window; });
  std::vector<PoolDemand> pools;
  for (const KvGroup& group : groups) {
    PoolDemand& pool = pools.emplace_back();
    pool.bytes_per_block = group.bytes_per_token() * limits.tokens_per_block;
    if (!group.window || !has_full_group) continue;
    pool.most_blocks = static_cast<std::int32_t>(std::min<std::int64_t>(
        2 * windowed_blocks(*group.window, limits.max_slices, limits), kMaxKvBlocks));
  }
  return pools;
}

std::int32_t count_kv_blocks(const KvCacheConfig& config, const KvBudget& budget) {
  const float fraction = config.free_gpu_memory_fraction.value_or(kDefaultMemoryFraction);
  if (!(fraction > 0 && fraction < 1)) {
    throw std::invalid_argument(
        message("free_gpu_memory_fraction must be between 0 and 1, not ", fraction));
  }
  if (config.max_tokens && *config.max_tokens < 1) {
    throw std::invalid_argument(
        message("the KV cache's max_tokens must be at least 1, not ", *config.max_tokens));
  }
  const auto blocks_for = [&](std::int64_t tokens) {
    const std::int64_t most = std::int64_t{kMaxKvBlocks} * budget.tokens_per_block;
    return static_cast<std::int32_t>(ceil_div(std::min(tokens, most), budget.tokens_per_block));
  };

  const auto allowed = static_cast<std::size_t>(static_cast<double>(budget.free_bytes) * fraction);
  std::int32_t blocks = blocks_in(budget, allowed);
  if (blocks < 1) {
    throw std::runtime_error(message(
        "there is no room for the KV cache: it needs at least ", mebibytes(bytes_for(budget, 1)),
        " and may use ", mebibytes(allowed), " of the ", mebibytes(budget.free_bytes),
        " left after loading. Raise free_gpu_memory_fraction, lower max_num_tokens and "
        "max_batch_size, or build with a smaller --qformat."));
  }
  if (config.max_tokens) {
    blocks = std::min(blocks, blocks_for(*config.max_tokens));
  } else if (!config.free_gpu_memory_fraction) {
    blocks = std::min(
        blocks, std::max(blocks_in(budget, budget.default_bytes), blocks_for(budget.max_seq_len)));
  }
  return blocks;
}

}  // namespace trtstack
