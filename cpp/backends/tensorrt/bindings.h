// Lays a step out as the engine's inputs and outputs. docs/internals/tensorrt.md lists them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backends/cuda/memory.h"
#include "backends/cuda/step.h"
#include "backends/tensorrt/context.h"

namespace trtstack::tensorrt {

class Bindings {
 public:
  // `attention` has an entry for each KV group. It and `memory` outlive this.
  Bindings(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
           std::span<const cuda::PagedAttention> attention, cuda::Allocator& allocator,
           cudaStream_t stream);

  // Valid until the next call.
  std::span<const Binding> of(const cuda::DeviceStep& step);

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

  void add_group(const cuda::DeviceStep& step, std::size_t index);

  const MemoryMap& memory_;
  std::span<const cuda::PagedAttention> attention_;
  std::string logits_name_;
  std::vector<GroupNames> names_;
  DeviceBuffer zeros_;  // the contents of the counts, whose lengths are what matters
  std::vector<Binding> bindings_;
};

}  // namespace trtstack::tensorrt
