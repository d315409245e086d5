// Residual, norm and FP8 quantization in one pass.
#pragma once

#include <cuda_runtime_api.h>

#include "common/half_type.h"
#include "common/row_output.h"

namespace trtstack::cuda {

// sum = input + residual, rounded to `type`; output = norm(sum) * scale + bias.
// Matrices are dense [rows, width]; every pointer is aligned to 16 bytes.
struct NormArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;               // a multiple of 8, at most 16,384
  bool subtract_mean = false;  // layer norm; otherwise RMS norm
  float epsilon = 0;
  const float* scale = nullptr;  // [width], constant
  const float* bias = nullptr;   // [width], constant, optional
  const void* input = nullptr;
  const void* residual = nullptr;  // optional
  void* sum = nullptr;             // optional
  RowOutput output;
};

void launch_norm(const NormArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
