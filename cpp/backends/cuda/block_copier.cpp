#include "backends/cuda/block_copier.h"

#include <algorithm>

namespace trtstack::cuda {

BlockCopier::BlockCopier(int card, const Plan& plan, int tokens_per_block, const MemoryMap& memory,
                         Allocator& allocator)
    : card_(card), memory_(memory), stream_(make_stream()) {
  std::size_t largest = 0;
  for (const KvGroup& group : plan.kv_groups) {
    const std::size_t bytes = group.bytes_per_token() * tokens_per_block;
    shapes_.push_back({static_cast<std::size_t>(group.num_layers), bytes / group.num_layers});
    largest = std::max(largest, bytes);
  }
  staging_ = allocator.pinned(largest);
}

void BlockCopier::read(std::int32_t group, BlockId block, std::span<std::byte> destination) {
  const std::lock_guard lock(mutex_);
  copy(group, block, cudaMemcpyDeviceToHost);
  std::copy_n(staging_.get(), destination.size(), destination.begin());
}

void BlockCopier::write(std::int32_t group, BlockId block, std::span<const std::byte> source) {
  const std::lock_guard lock(mutex_);
  std::ranges::copy(source, staging_.get());
  copy(group, block, cudaMemcpyHostToDevice);
}

// A pool is [layer, block]. Layers can lie further apart than a 2D copy's pitch may be.
void BlockCopier::copy(std::int32_t group, BlockId block, cudaMemcpyKind direction) {
  constexpr std::string_view kWhat = "copying a KV block";
  check(cudaSetDevice(card_), "choosing the device");
  const KvPool& pool = memory_.kv_pools[group];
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

}  // namespace trtstack::cuda
