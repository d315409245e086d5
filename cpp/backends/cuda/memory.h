#pragma once

#include <cstddef>
#include <string_view>

#include "runtime/device.h"

namespace trtstack::cuda {

// Allocates and keeps count. It outlives its buffers.
class Allocator {
 public:
  // When memory runs out, the error gives `purpose` and the numbers.
  DeviceBuffer device(std::size_t bytes, std::string_view purpose);
  // Page-locked host memory.
  DeviceBuffer pinned(std::size_t bytes);

  const MemoryUsage& usage() const { return usage_; }

 private:
  MemoryUsage usage_;
};

std::size_t free_device_memory();

}  // namespace trtstack::cuda
