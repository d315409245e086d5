// Lays a step out as the engine's inputs and outputs. docs/internals/tensorrt.md lists them.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/memory.h"
#include "backends/cuda/step.h"
#include "backends/tensorrt/context.h"
#include "common/check.h"
#include "support/message.h"

namespace trtstack::tensorrt {

class Bindings {
 public:
  // `attention` has an entry for each KV group. It and `memory` outlive this.
  Bindings(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
           std::span<const cuda::PagedAttention> attention, cuda::Allocator& allocator,
           cudaStream_t stream)
      : memory_(memory), attention_(attention), logits_name_(plan.outputs.logits) {
    int cache = 0;  // the layers are numbered through the groups
    for (const KvGroup& group : plan.kv_groups) {
      const std::string suffix = names_.empty() ? "" : message(".", names_.size());
      names_.push_back(
          {"work_list" + suffix, "decode_count" + suffix, "prefill_count" + suffix, {}});
      for (int layer = 0; layer < group.num_layers; ++layer, ++cache) {
        names_.back().caches.push_back(
            {message("cache.", cache), message("updated_cache.", cache)});
      }
    }
    const std::size_t bytes = (limits.max_tokens + 1) * sizeof(std::int32_t);
    zeros_ = allocator.device(bytes, "a step's metadata (lower max_num_tokens)");
    cuda::check(cudaMemsetAsync(zeros_.get(), 0, bytes, stream), "clearing memory");
  }

  // Valid until the next call.
  std::span<const Binding> of(const cuda::DeviceStep& step) {
    // A step that wants no logits still has to fill the cache: it computes those of row 0.
    const void* output_rows = step.output_rows;
    if (step.num_outputs == 0) output_rows = zeros_.get();
    bindings_ = {
        {"input_ids", step.tokens, step.num_tokens},
        {"positions", step.positions, step.num_tokens},
        {"output_rows", output_rows, std::max(step.num_outputs, 1)},
        {"block_tables", step.block_tables, static_cast<std::int64_t>(step.block_table_words)},
        {logits_name_.c_str(), memory_.logits},
    };
    if (step.rope_rows != nullptr)
      bindings_.push_back({"rope_rows", step.rope_rows, step.num_tokens});
    for (std::size_t group = 0; group < names_.size(); ++group) add_group(step, group);
    return bindings_;
  }

 private:
  struct CacheNames {
    std::string input;
    std::string output;
  };

  struct GroupNames {
    std::string work_list;
    std::string decode_count;
    std::string prefill_count;
    std::vector<CacheNames> caches;
  };

  void add_group(const cuda::DeviceStep& step, std::size_t index) {
    const cuda::GroupStep& group = step.groups[index];
    const cuda::PagedAttention& attention = attention_[index];
    const GroupNames& names = names_[index];
    // A graph is replayed for work lists of any length, so it is told of the longest.
    const std::size_t work_list_words =
        step.padded ? attention.max_work_list_words() : group.attention.work_list_words;
    bindings_.insert(
        bindings_.end(),
        {{names.work_list.c_str(), group.work_list, static_cast<std::int64_t>(work_list_words)},
         {names.decode_count.c_str(), zeros_.get(), group.attention.num_decodes + 1},
         {names.prefill_count.c_str(), zeros_.get(), group.attention.num_prefill_items + 1}});

    const KvPool& pool = memory_.kv_pools[index];
    const std::int64_t blocks = pool.num_blocks + 1;
    const auto block_words = static_cast<std::int64_t>(attention.block_bytes() / 4);
    const std::byte* cache = pool.data;
    for (const auto& [input, output] : names.caches) {
      bindings_.push_back({input.c_str(), cache, blocks, block_words});
      bindings_.push_back({output.c_str(), cache});
      cache += blocks * attention.block_bytes();
    }
  }

  const MemoryMap& memory_;
  std::span<const cuda::PagedAttention> attention_;
  std::string logits_name_;
  std::vector<GroupNames> names_;
  DeviceBuffer zeros_;  // the contents of the counts, whose lengths are what matters
  std::vector<Binding> bindings_;
};

}  // namespace trtstack::tensorrt
