#include "backends/tensorrt/bindings.h"

#include <algorithm>

#include "common/check.h"
#include "runtime/message.h"

namespace trtstack::tensorrt {

Bindings::Bindings(int num_layers, const StepLimits& limits, const MemoryMap& memory,
                   const cuda::PagedAttention& attention, cuda::Allocator& allocator,
                   cudaStream_t stream)
    : memory_(memory), attention_(attention) {
  for (int layer = 0; layer < num_layers; ++layer) {
    cache_names_.push_back({message("cache.", layer), message("updated_cache.", layer)});
  }
  const std::size_t bytes = (limits.max_tokens + 1) * sizeof(std::int32_t);
  zeros_ = allocator.device(bytes, "a step's metadata (lower max_num_tokens)");
  cuda::check(cudaMemsetAsync(zeros_.get(), 0, bytes, stream), "clearing memory");
}

std::span<const Binding> Bindings::of(const cuda::Step& step) {
  const cuda::GroupStep& group = step.groups.front();
  // A graph is replayed for work lists of any length, so it is told of the longest.
  const std::size_t work_list_words =
      step.padded ? attention_.max_work_list_words() : group.attention.work_list_words;
  // A step that wants no logits still has to fill the cache: it computes those of row 0.
  const void* output_rows = step.output_rows;
  if (step.num_outputs == 0) output_rows = zeros_.get();
  bindings_ = {
      {"input_ids", step.tokens, step.num_tokens},
      {"positions", step.positions, step.num_tokens},
      {"output_rows", output_rows, std::max(step.num_outputs, 1)},
      {"work_list", group.work_list, static_cast<std::int64_t>(work_list_words)},
      {"block_tables", step.block_tables, static_cast<std::int64_t>(step.block_table_words)},
      {"decode_count", zeros_.get(), group.attention.num_decodes + 1},
      {"prefill_count", zeros_.get(), group.attention.num_prefill_items + 1},
      {"logits", memory_.logits},
  };

  const KvPool& pool = memory_.kv_pools.front();
  const std::int64_t blocks = pool.num_blocks + 1;
  const auto block_words = static_cast<std::int64_t>(attention_.block_bytes() / 4);
  const std::byte* cache = pool.data;
  for (const CacheNames& names : cache_names_) {
    bindings_.push_back({names.input.c_str(), cache, blocks, block_words});
    bindings_.push_back({names.output.c_str(), cache});
    cache += blocks * attention_.block_bytes();
  }
  return bindings_;
}

}  // namespace trtstack::tensorrt
