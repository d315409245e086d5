// Copies KV blocks between a card's pools and host memory, beside the steps.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "backends/cuda/handles.h"
#include "backends/cuda/memory.h"

namespace trtstack::cuda {

// Any threads may use it, one copy at a time. It has a stream of its own and allocates nothing
// after it is made, so it waits for no step and disturbs no capture.
class BlockCopier {
 public:
  // The card is current. `memory` and the allocator outlive this.
  BlockCopier(int card, const Plan& plan, int tokens_per_block, const MemoryMap& memory,
              Allocator& allocator);

  void read(std::int32_t group, BlockId block, std::span<std::byte> destination);
  void write(std::int32_t group, BlockId block, std::span<const std::byte> source);

 private:
  struct Shape {
    std::size_t num_layers;
    std::size_t layer_bytes;  // of one block
  };

  void copy(std::int32_t group, BlockId block, cudaMemcpyKind direction);

  int card_;
  const MemoryMap& memory_;
  std::vector<Shape> shapes_;  // for each KV group
  Stream stream_;
  std::mutex mutex_;
  DeviceBuffer staging_;  // pinned: one block, layer after layer
};

}  // namespace trtstack::cuda
