#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "common/check.h"

namespace trtstack::cuda::test {

// Owns device memory. Copies wait for the whole device, and so report a kernel's faults.
template <typename T>
class DeviceArray {
 public:
  // Not initialized: under the emulator every byte is 0xFF, a NaN in each floating-point type.
  explicit DeviceArray(std::size_t size) : size_(size) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, size * sizeof(T)), "allocating an array");
    data_.reset(static_cast<T*>(memory));
  }

  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    upload(values);
  }

  [[nodiscard]] T* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

  void upload(const std::vector<T>& values, std::size_t first = 0) {
    copy(data() + first, values.data(), values.size(), cudaMemcpyHostToDevice);
  }

  [[nodiscard]] std::vector<T> download(std::size_t first, std::size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), data() + first, count, cudaMemcpyDeviceToHost);
    return values;
  }

  [[nodiscard]] std::vector<T> download() const { return download(0, size_); }

  void fill_bytes(int byte) {
    check(cudaMemset(data(), byte, size_ * sizeof(T)), "filling an array");
    check(cudaDeviceSynchronize(), "filling an array");
  }

 private:
  struct Free {
    void operator()(T* memory) const { cudaFree(memory); }
  };

  static void copy(T* to, const T* from, std::size_t count, cudaMemcpyKind kind) {
    check(cudaDeviceSynchronize(), "running kernels");
    check(cudaMemcpy(to, from, count * sizeof(T), kind), "copying an array");
    check(cudaDeviceSynchronize(), "copying an array");
  }

  std::unique_ptr<T, Free> data_;
  std::size_t size_;
};

}  // namespace trtstack::cuda::test
