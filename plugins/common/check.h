#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace trtstack::cuda {

// `what` completes "CUDA failed while ...".
inline void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next caller to ask would be blamed for it
  throw std::runtime_error("CUDA failed while " + std::string(what) + ": " +
                           cudaGetErrorString(status) + " (" + cudaGetErrorName(status) + ")");
}

}  // namespace trtstack::cuda
