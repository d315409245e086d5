#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/half_type.h"
#include "encoder/slices.h"

namespace trtstack::cuda {

// output[i] = the mean or the maximum of the input's rows from first_rows[i] to the end of their
// slice. Without `first_rows`, it is input[i].
struct Pool {
  HalfType type = HalfType::kFloat16;
  bool float32_input = false;
  bool takes_maximum = false;
  int rows = 0;  // of the output
  int width = 0;
  int input_width = 0;
  Slices slices;
  const std::int32_t* first_rows = nullptr;
  const void* input = nullptr;
  float* output = nullptr;
};

void launch_pool(const Pool& pool, cudaStream_t stream);

}  // namespace trtstack::cuda
