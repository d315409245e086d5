// Lays a step out as the engine's inputs and outputs. docs/tensorrt-target.md lists them.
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
  // All but `limits` outlive this.
  Bindings(int num_layers, const StepLimits& limits, const MemoryMap& memory,
           const cuda::PagedAttention& attention, cuda::Allocator& allocator, cudaStream_t stream);

  // Valid until the next call.
  std::span<const Binding> of(const cuda::Step& step);

 private:
  struct CacheNames {
    std::string input;
    std::string output;
  };

  const MemoryMap& memory_;
  const cuda::PagedAttention& attention_;
  std::vector<CacheNames> cache_names_;
  DeviceBuffer zeros_;  // the contents of the counts, whose lengths are what matters
  std::vector<Binding> bindings_;
};

}  // namespace trtstack::tensorrt
