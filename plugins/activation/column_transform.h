// Reorders and scales a product's inputs, as act-order and smoothed weights need.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/half_type.h"
#include "common/row_output.h"

namespace trtstack::cuda {

// output[c] = input[permutation[c]] * scale[c]. Matrices are dense, and all is aligned to 16 bytes.
struct ColumnTransformArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;                              // a multiple of 8, at most 65,536
  const std::int32_t* permutation = nullptr;  // [width], optional
  const float* scale = nullptr;               // [width], optional
  const void* input = nullptr;
  RowOutput output;
};

void launch_column_transform(const ColumnTransformArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
