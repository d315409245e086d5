// A step's metadata, gathered in pinned memory and uploaded with one copy.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <span>
#include <stdexcept>

#include "backends/cuda/memory.h"
#include "common/check.h"
#include "support/arithmetic.h"

namespace trtstack::cuda {

inline constexpr int kStepsInFlight = 2;

// An array being written on the host, and where the upload will put it.
template <class T>
struct Staged {
  std::span<T> host;
  T* device = nullptr;
};

// Arrays are laid out both ways from an anchor, each aligned to kAlignment, as TensorRT asks:
//
//   [ unused | ... floating 2 | floating 1 ] anchor [ fixed 1 | fixed 2 ... | unused ]
//
// A fixed array's address depends only on the sizes of the fixed ones before it, so a CUDA graph
// can hold it. A graph reaches a floating array by an index from base(), which never moves
// either. The host has a copy for each step in flight; the stream's order protects the device's.
class StagingBuffer {
 public:
  StagingBuffer(Allocator& allocator, std::size_t floating_bytes, std::size_t fixed_bytes)
      : anchor_(round_up(floating_bytes, kAlignment)),
        size_(anchor_ + fixed_bytes),
        device_(allocator.device(size_, "a step's metadata (lower max_batch_size)")) {
    for (DeviceBuffer& slot : slots_) slot = allocator.pinned(size_);
  }

  std::size_t floating_bytes() const { return anchor_; }
  std::byte* base() const { return device_.get(); }

  // Starts an empty step in the host copy `slot`.
  void begin(int slot) {
    host_ = slots_[slot].get();
    begin_ = end_ = upload_end_ = anchor_;
  }

  template <class T>
  Staged<T> fixed(std::size_t count) {
    const std::size_t offset = round_up(end_, kAlignment);
    const std::size_t end = offset + count * sizeof(T);
    if (end > size_) throw std::logic_error("a step is larger than the runner's limits");
    end_ = upload_end_ = end;
    return at<T>(offset, count);
  }

  template <class T>
  Staged<T> floating(std::size_t count) {
    const std::size_t padded = round_up(count * sizeof(T), kAlignment);
    if (padded > begin_) throw std::logic_error("a step is larger than the staging buffer");
    begin_ -= padded;
    return at<T>(begin_, count);
  }

  // The latest fixed array's last bytes were not needed.
  void skip_last(std::size_t bytes) { upload_end_ -= bytes; }

  void upload(cudaStream_t stream) const {
    check(cudaMemcpyAsync(base() + begin_, host_ + begin_, upload_end_ - begin_,
                          cudaMemcpyHostToDevice, stream),
          "uploading a step");
  }

 private:
  template <class T>
  Staged<T> at(std::size_t offset, std::size_t count) const {
    return {{reinterpret_cast<T*>(host_ + offset), count}, reinterpret_cast<T*>(base() + offset)};
  }

  std::size_t anchor_;
  std::size_t size_;
  DeviceBuffer device_;
  std::array<DeviceBuffer, kStepsInFlight> slots_;
  std::byte* host_ = nullptr;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t upload_end_ = 0;
};

}  // namespace trtstack::cuda
