#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/check.h"
#include "cuda/support/data.h"
#include "cuda/support/device_array.h"

namespace trtstack::cuda::benchmark {

// Fills the array with repeats of one stretch of normal values.
template <typename T>
void fill_random(test::DeviceArray<std::uint8_t>& array, float deviation) {
  const test::DeviceArray first(test::random_normal<T>(1U << 20U, 1, deviation));
  std::size_t filled = first.size() * sizeof(T);
  check(cudaMemcpy(array.data(), first.data(), filled, cudaMemcpyDeviceToDevice), "filling");
  for (; filled < array.size(); filled *= 2) {
    check(cudaMemcpy(array.data() + filled, array.data(), std::min(filled, array.size() - filled),
                     cudaMemcpyDeviceToDevice),
          "filling");
  }
}

}  // namespace trtstack::cuda::benchmark
