#include "backends/cuda/memory.h"

#include <algorithm>
#include <stdexcept>

#include "backends/cuda/handles.h"
#include "runtime/message.h"

namespace trtstack::cuda {
namespace {

struct CardMemory {
  std::size_t free = 0;
  std::size_t total = 0;
};

CardMemory card_memory() {
  CardMemory memory;
  check(cudaMemGetInfo(&memory.free, &memory.total), "measuring free memory");
  return memory;
}

DeviceBuffer counted(void* data, std::size_t bytes, std::size_t& count,
                     cudaError_t (*release)(void*)) {
  count += bytes;
  return {static_cast<std::byte*>(data), [&count, bytes, release](std::byte* buffer) {
            report(release(buffer), "freeing memory");
            count -= bytes;
          }};
}

}  // namespace

DeviceBuffer Allocator::device(std::size_t bytes, std::string_view purpose) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, std::max(bytes, kAlignment));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    const CardMemory memory = card_memory();
    throw std::runtime_error(message("the GPU has ", mebibytes(memory.free), " free of ",
                                     mebibytes(memory.total), ", and ", mebibytes(bytes),
                                     " are needed for ", purpose));
  }
  check(status, "allocating device memory");
  return counted(data, bytes, usage_.gpu, cudaFree);
}

DeviceBuffer Allocator::pinned(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), message("pinning ", mebibytes(bytes), " of host memory"));
  return counted(data, bytes, usage_.pinned, cudaFreeHost);
}

std::size_t free_device_memory() { return card_memory().free; }

}  // namespace trtstack::cuda
