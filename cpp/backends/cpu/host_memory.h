// Memory that is reserved at once, and takes physical pages only as it is written.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "runtime/ranks/device.h"

namespace trtstack::cpu {

class HostMemory {
 public:
  // As Device::allocate. A buffer may outlive this object.
  DeviceBuffer allocate(std::size_t bytes, std::string_view purpose);
  std::size_t bytes_reserved() const { return *reserved_; }

 private:
  std::shared_ptr<std::atomic<std::size_t>> reserved_ =
      std::make_shared<std::atomic<std::size_t>>(0);
};

// The whole pages among these bytes of a buffer lose their contents and their physical memory.
void give_back_pages(std::span<std::byte> bytes);

// An uninitialized array that operations share. Each reserves its need when it is bound.
template <class T>
class Scratch {
 public:
  void reserve(HostMemory& memory, std::size_t count) {
    if (count <= capacity_) return;
    buffer_ = memory.allocate(count * sizeof(T), "scratch space");
    capacity_ = count;
  }
  T* data() const { return reinterpret_cast<T*>(buffer_.get()); }

 private:
  DeviceBuffer buffer_;
  std::size_t capacity_ = 0;
};

}  // namespace trtstack::cpu
