#include "executor/steps/chunking.h"

#include <algorithm>
#include <vector>

namespace trtstack {
namespace {

void serve_in_order(std::span<std::int32_t> sizes, std::int32_t budget) {
  for (std::int32_t& size : sizes) {
    size = std::min(size, budget);
    budget -= size;
  }
}

// Contexts below the common share get all they need, which raises the share of the rest.
void serve_equally(std::span<std::int32_t> sizes, std::int32_t budget) {
  std::vector<std::int32_t> ascending(sizes.begin(), sizes.end());
  std::ranges::sort(ascending);
  auto sharers = static_cast<std::int32_t>(sizes.size());
  for (const std::int32_t size : ascending) {
    if (size > budget / sharers) break;
    budget -= size;
    --sharers;
  }
  if (sharers == 0) return;
  const std::int32_t share = budget / sharers;
  std::int32_t spare = budget % sharers;
  for (std::int32_t& size : sizes) {
    if (size > share) size = share + (spare-- > 0 ? 1 : 0);
  }
}

}  // namespace

void cut_into_chunks(std::span<std::int32_t> sizes, std::int32_t budget,
                     ContextChunkingPolicy policy) {
  if (policy == ContextChunkingPolicy::kEqualProgress) {
    serve_equally(sizes, budget);
  } else {
    serve_in_order(sizes, budget);
  }
}

void keep_whole_contexts(std::span<std::int32_t> sizes, std::int32_t budget,
                         std::int32_t max_num_tokens) {
  for (std::int32_t& size : sizes) {
    if (size > budget && size <= max_num_tokens) budget = 0;
    size = std::min(size, budget);
    budget -= size;
  }
}

}  // namespace trtstack
