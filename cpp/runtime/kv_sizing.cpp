#include "runtime/kv_sizing.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/arithmetic.h"
#include "runtime/message.h"

namespace trtstack {
namespace {

constexpr float kDefaultMemoryFraction = 0.9F;
// Keeps a pool's token count within 32 bits, and the host's tables small for tiny models.
constexpr std::int64_t kMaxBlocks = 1U << 20U;

}  // namespace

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
  const auto blocks_in = [&](std::size_t bytes) {
    return static_cast<std::int64_t>(bytes / budget.bytes_per_block) - 1;  // less the null block
  };
  const auto blocks_for = [&](std::int64_t tokens) {
    return ceil_div(std::min(tokens, kMaxBlocks * budget.tokens_per_block),
                    budget.tokens_per_block);
  };

  const auto allowed = static_cast<std::size_t>(static_cast<double>(budget.free_bytes) * fraction);
  std::int64_t blocks = std::min(blocks_in(allowed), kMaxBlocks);
  if (blocks < 1) {
    throw std::runtime_error(
        message("there is no room for the KV cache: it needs at least ",
                mebibytes(2 * budget.bytes_per_block), " and may use ", mebibytes(allowed),
                " of the ", mebibytes(budget.free_bytes),
                " left after loading. Raise free_gpu_memory_fraction, lower max_num_tokens and "
                "max_batch_size, or build with a smaller --qformat."));
  }
  if (config.max_tokens) {
    blocks = std::min(blocks, blocks_for(*config.max_tokens));
  } else if (!config.free_gpu_memory_fraction) {
    blocks =
        std::min(blocks, std::max(blocks_in(budget.default_bytes), blocks_for(budget.max_seq_len)));
  }
  return static_cast<std::int32_t>(blocks);
}

}  // namespace trtstack
