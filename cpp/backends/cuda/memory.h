#pragma once

#include <cstddef>
#include <string_view>

#include "runtime/ranks/device.h"

namespace trtstack::cuda {

// Allocates and keeps count. It outlives its buffers.
class Allocator {
 public:
  // When memory runs out, the error gives `purpose` and the numbers.
  DeviceBuffer device(std::size_t bytes, std::string_view purpose);
  // Page-locked host memory.
  DeviceBuffer pinned(std::size_t bytes);

  const MemoryUsage& usage() const { return usage_; }
  // What the current card can still give. One that shares the system's memory keeps a part back.
  std::size_t free_bytes() const;
  // Of that, the KV pools' part when the user has set no limit.
  std::size_t default_kv_bytes() const;
  // Throws std::runtime_error if `bytes` would come out of the system's part. The driver itself
  // would hand them over.
  void spare_the_system(std::size_t bytes, std::string_view purpose) const;

 private:
  MemoryUsage usage_;
};

}  // namespace trtstack::cuda
