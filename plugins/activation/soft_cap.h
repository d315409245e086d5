#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trtstack::cuda {

// values[i] = cap * tanh(values[i] / cap). `values` is aligned to 16 bytes, and `count` is a
// multiple of 4.
void launch_soft_cap(float* values, std::int64_t count, float cap, cudaStream_t stream);

}  // namespace trtstack::cuda
