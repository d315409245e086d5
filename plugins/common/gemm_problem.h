#pragma once

#include <cstdint>

#include "common/half_type.h"

namespace trtstack::cuda {

// output[rows, n] = input[rows, k] * weight[n, k]^T + bias, summed in float32. A row's bits depend
// on neither `rows` nor its place among them.
//
// Pointers and the rows of input and output are aligned to 16 bytes. The weight and the bias are
// constants, which a kernel may read while its predecessor still runs.
struct GemmProblem {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int n = 0;  // a multiple of 16
  int k = 0;  // a multiple of 32
  const void* input = nullptr;
  std::int64_t input_stride = 0;  // in elements, as is output_stride
  const float* bias = nullptr;    // [n], optional
  void* output = nullptr;
  std::int64_t output_stride = 0;
  bool float32_output = false;  // or else `type`
};

}  // namespace trtstack::cuda
