#include "runtime/ranks/kv_sizing.h"

#include <algorithm>
#include <stdexcept>

#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

constexpr float kDefaultMemoryFraction = 0.9F;

using PoolSizes = std::vector<std::int32_t>;  // blocks, by KV group

std::int32_t blocks_holding(std::int64_t tokens, const StepLimits& limits) {
  const std::int64_t most = std::int64_t{kMaxKvBlocks} * limits.tokens_per_block;
  return static_cast<std::int32_t>(ceil_div(std::min(tokens, most), limits.tokens_per_block));
}

// The most blocks of a windowed group that this many running sequences hold at once. A window
// seldom starts on a block's boundary, and a copied block's source is held for a step. Blocks are
// released only when a step is collected, and two steps may be in flight.
std::int64_t windowed_blocks(std::int32_t window, std::int64_t sequences,
                             const StepLimits& limits) {
  return sequences * (blocks_holding(window, limits) + 2) +
         std::int64_t{2} * blocks_holding(limits.max_tokens, limits);
}

// How much a windowed pool gets beside a full one.
enum class WindowedShare : std::uint8_t { kOneSequence, kEven };

// One rank's pools, as a function of the number of blocks in those that keep every token. Where
// there is none such, all pools have that number.
class PoolSplit {
 public:
  PoolSplit(std::span<const KvGroup> groups, const StepLimits& limits)
      : groups_(groups), limits_(limits) {
    for (const KvGroup& group : groups) {
      (group.window ? windowed_bytes_ : full_bytes_) += group.bytes_per_token();
    }
  }

  // A windowed pool gets `extra` blocks more than its share. It stops at the size of the full
  // pools, and at twice what a full batch holds: the other half keeps the ends of cached prefixes.
  PoolSizes sizes(std::int32_t full, WindowedShare share, std::int32_t extra = 0) const {
    PoolSizes blocks;
    for (const KvGroup& group : groups_) {
      std::int64_t own = full;
      if (group.window && full_bytes_ > 0) {
        own = std::min({own, share_of(*group.window, full, share) + extra,
                        2 * windowed_blocks(*group.window, limits_.max_slices, limits_)});
      }
      blocks.push_back(static_cast<std::int32_t>(own));
    }
    return blocks;
  }

  std::size_t bytes(const PoolSizes& blocks) const {
    std::size_t total = 0;
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      const std::size_t with_null_block = blocks[group] + 1;
      total += with_null_block * limits_.tokens_per_block * groups_[group].bytes_per_token();
    }
    return total;
  }

  // The largest n up to `most` whose sizes_for(n) fit in `budget`, or else 0.
  template <class SizesFor>
  std::int32_t most_within(std::size_t budget, std::int32_t most, const SizesFor& sizes_for) const {
    std::int32_t n = 0;
    for (std::int32_t more = kMaxKvBlocks; more > 0; more /= 2) {
      if (n + more <= most && bytes(sizes_for(n + more)) <= budget) n += more;
    }
    return n;
  }

 private:
  // Short sequences fill the windowed pools first, and long ones the full pools. With equal bytes
  // for the two kinds, any traffic has at least half of what the best split for it would give.
  std::int64_t share_of(std::int32_t window, std::int64_t full, WindowedShare share) const {
    const std::int64_t one_sequence = windowed_blocks(window, 1, limits_);
    if (share == WindowedShare::kOneSequence) return one_sequence;
    const auto equal_bytes = static_cast<std::int64_t>(full * full_bytes_ / windowed_bytes_);
    // No traffic needs less than sequences of the greatest length do.
    const std::int64_t beside_longest =
        full * (blocks_holding(window, limits_) + 1) / blocks_holding(limits_.max_seq_len, limits_);
    return std::max({one_sequence, equal_bytes, beside_longest});
  }

  std::span<const KvGroup> groups_;
  StepLimits limits_;
  std::size_t full_bytes_ = 0;  // of a token, in all groups of the kind
  std::size_t windowed_bytes_ = 0;
};

void check_pool_config(const KvCacheConfig& config) {
  const float fraction = config.free_gpu_memory_fraction.value_or(kDefaultMemoryFraction);
  if (!(fraction > 0 && fraction < 1)) {
    throw std::invalid_argument(
        message("free_gpu_memory_fraction must be between 0 and 1, not ", fraction));
  }
  if (config.max_tokens && *config.max_tokens < 1) {
    throw std::invalid_argument(
        message("the KV cache's max_tokens must be at least 1, not ", *config.max_tokens));
  }
}

bool sets_pool_size(const KvCacheConfig& config) {
  return config.max_tokens || config.free_gpu_memory_fraction;
}

// What the pools must hold beyond the device's default. A required sequence comes before a
// windowed pool's share.
enum class LongestSequence : std::uint8_t { kIgnored, kWanted, kRequired };

PoolSizes size_rank(const Plan& plan, const KvCacheConfig& config, const StepLimits& limits,
                    const KvRoom& room, LongestSequence longest) {
  const PoolSplit split(plan.kv_groups, limits);
  const auto even = [&](std::int32_t n) { return split.sizes(n, WindowedShare::kEven); };
  const auto lean = [&](std::int32_t n) { return split.sizes(n, WindowedShare::kOneSequence); };
  const std::int32_t context = blocks_holding(limits.max_seq_len, limits);

  auto budget = static_cast<std::size_t>(static_cast<double>(room.free_bytes) *
                                         cache_memory_fraction(config));
  if (const std::size_t least = split.bytes(even(1)); least > budget) {
    throw std::runtime_error(
        message("there is no room for the KV cache: it needs at least ", mebibytes(least),
                " and may use ", mebibytes(budget), " of the ", mebibytes(room.free_bytes),
                " left after loading. Raise free_gpu_memory_fraction, lower max_num_tokens and "
                "max_batch_size, or build with a smaller --qformat."));
  }
  if (!sets_pool_size(config)) {
    const std::size_t least = longest == LongestSequence::kIgnored ? 0 : split.bytes(even(context));
    budget = std::min(budget, std::max(room.default_bytes, least));
  }
  std::int32_t most = config.max_tokens ? blocks_holding(*config.max_tokens, limits) : kMaxKvBlocks;
  if (plan.tensorrt) most = std::min(most, plan.tensorrt->max_kv_blocks);

  std::int32_t full = split.most_within(budget, most, even);
  if (longest == LongestSequence::kRequired)
    full = std::max(full, split.most_within(budget, std::min(most, context), lean));
  const auto with_rest = [&](std::int32_t extra) {
    return split.sizes(full, WindowedShare::kOneSequence, extra);
  };
  return with_rest(split.most_within(budget, full, with_rest));
}

std::int32_t longest_sequence(std::span<const KvGroup> groups, const PoolSizes& blocks,
                              const StepLimits& limits) {
  std::int32_t length = limits.max_seq_len;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const auto& window = groups[group].window;
    if (window && blocks[group] >= windowed_blocks(*window, 1, limits)) continue;
    length = std::min(length, blocks[group] * limits.tokens_per_block);
  }
  return length;
}

}  // namespace

double cache_memory_fraction(const KvCacheConfig& config) {
  check_pool_config(config);
  return config.free_gpu_memory_fraction.value_or(kDefaultMemoryFraction);
}

KvSizes size_kv_pools(const Engine& engine, const ExecutorConfig& config, const StepLimits& limits,
                      std::span<const KvRoom> rooms) {
  const KvCacheConfig& cache = config.kv_cache_config;
  check_pool_config(cache);
  // A pool's size, set now, overrides a length that was set for the build.
  const bool keeps_seq_len =
      config.max_seq_len || (engine.limits.given.max_seq_len && !sets_pool_size(cache));

  // A block id means the same on every rank, so the rank with the least room decides.
  const std::vector<KvGroup>& groups = engine.plans.front().kv_groups;
  PoolSizes blocks(groups.size(), kMaxKvBlocks);
  PoolSizes kept = blocks;
  for (std::size_t rank = 0; rank < rooms.size(); ++rank) {
    const auto lower = [&](PoolSizes& sizes, LongestSequence longest) {
      const PoolSizes own = size_rank(engine.plans[rank], cache, limits, rooms[rank], longest);
      std::ranges::transform(sizes, own, sizes.begin(), std::ranges::min);
    };
    lower(blocks, keeps_seq_len ? LongestSequence::kRequired : LongestSequence::kWanted);
    if (rooms[rank].grows_on_use && !sets_pool_size(cache)) lower(kept, LongestSequence::kIgnored);
  }
  std::ranges::transform(kept, blocks, kept.begin(), std::ranges::min);

  const std::int32_t length = longest_sequence(groups, blocks, limits);
  if (length < limits.max_seq_len && keeps_seq_len) {
    throw std::invalid_argument(message(config.max_seq_len ? "" : "the engine's ",
                                        "max_seq_len is ", limits.max_seq_len,
                                        ", but the KV cache holds only ", length,
                                        " tokens. Lower it, or give the cache more memory."));
  }
  return {blocks, kept, length};
}

}  // namespace trtstack
