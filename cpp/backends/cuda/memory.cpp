#include "backends/cuda/memory.h"

#include <algorithm>
#include <stdexcept>

#include "backends/cuda/handles.h"
#include "support/message.h"
#include "support/system_limits.h"

namespace trtstack::cuda {
namespace {

// Of memory that the card shares with the system, one part in this many stays available.
constexpr std::size_t kSystemPart = 8;

struct CardMemory {
  std::size_t free = 0;
  std::size_t total = 0;
};

CardMemory card_memory() {
  CardMemory memory;
  check(cudaMemGetInfo(&memory.free, &memory.total), "measuring free memory");
  return memory;
}

// As on Jetson and DGX Spark.
bool shares_system_memory() { return attribute_of(current_card(), cudaDevAttrIntegrated) != 0; }

std::size_t left_after(std::size_t taken, std::size_t bytes) {
  return bytes - std::min(bytes, taken);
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

// Of shared memory, the driver calls only unused pages free, and reading an engine fills those with
// cached files. The system drops them on demand, so its own figure counts, up to the card's total.
std::size_t Allocator::free_bytes() const {
  const CardMemory memory = card_memory();
  if (!shares_system_memory()) return memory.free;
  const std::size_t available =
      std::min(system_available_memory(), left_after(usage_.gpu + usage_.pinned, memory.total));
  return left_after(memory.total / kSystemPart, available);
}

// Old prompts would fill any pool, in memory that other programs have a better use for.
std::size_t Allocator::default_kv_bytes() const {
  return shares_system_memory() ? free_bytes() / 2 : free_bytes();
}

void Allocator::spare_the_system(std::size_t bytes, std::string_view purpose) const {
  if (!shares_system_memory()) return;
  const std::size_t free = free_bytes();
  if (bytes <= free) return;
  throw std::runtime_error(message("the GPU shares the system's memory, and has ", mebibytes(free),
                                   " free once ", mebibytes(card_memory().total / kSystemPart),
                                   " are left to the system; ", mebibytes(bytes),
                                   " are needed for ", purpose));
}

}  // namespace trtstack::cuda
