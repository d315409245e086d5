// Copies KV blocks between a card's pools and host memory, beside the steps.
#pragma once

#include <algorithm>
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
              Allocator& allocator)
      : card_(card), memory_(memory), stream_(make_stream()) {
    std::size_t largest = 0;
    for (const KvGroup& group : plan.kv_groups) {
      const std::size_t bytes = group.bytes_per_token() * tokens_per_block;
      shapes_.push_back({static_cast<std::size_t>(group.num_layers), bytes / group.num_layers});
      largest = std::max(largest, bytes);
    }
    shapes_.push_back({1, plan.state_bytes});
    staging_ = allocator.pinned(std::max(largest, plan.state_bytes));
  }

  void read(std::int32_t group, BlockId block, std::span<std::byte> destination) {
    const std::lock_guard lock(mutex_);
    copy(group, block, cudaMemcpyDeviceToHost);
    std::copy_n(staging_.get(), destination.size(), destination.begin());
  }

  void write(std::int32_t group, BlockId block, std::span<const std::byte> source) {
    const std::lock_guard lock(mutex_);
    std::ranges::copy(source, staging_.get());
    copy(group, block, cudaMemcpyHostToDevice);
  }

 private:
  struct Shape {
    std::size_t num_layers;
    std::size_t layer_bytes;  // of one block
  };

  // A pool is [layer, block]. Layers can lie further apart than a 2D copy's pitch may be.
  void copy(std::int32_t group, BlockId block, cudaMemcpyKind direction) {
    constexpr std::string_view kWhat = "copying a KV block";
    check(cudaSetDevice(card_), "choosing the device");
    const KvPool pool =
        group < std::ssize(memory_.kv_pools) ? memory_.kv_pools[group] : KvPool{memory_.states};
    const auto [num_layers, bytes] = shapes_[group];
    const bool reads = direction == cudaMemcpyDeviceToHost;
    for (std::size_t layer = 0; layer < num_layers; ++layer) {
      std::byte* device = pool.data + (layer * (pool.num_blocks + 1) + block) * bytes;
      std::byte* host = staging_.get() + layer * bytes;
      check(cudaMemcpyAsync(reads ? host : device, reads ? device : host, bytes, direction,
                            stream_.get()),
            kWhat);
    }
    check(cudaStreamSynchronize(stream_.get()), kWhat);
  }

  int card_;
  const MemoryMap& memory_;
  std::vector<Shape> shapes_;  // for each KV group, and then of a state slot
  Stream stream_;
  std::mutex mutex_;
  DeviceBuffer staging_;  // pinned: one block, layer after layer
};

}  // namespace trtstack::cuda
