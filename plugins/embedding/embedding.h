#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/half_type.h"

namespace trtstack::cuda {

// output[r] = table[tokens[r] - first_token] * scale + position_table[positions[r]], where a row
// outside the table is zero. Matrices are dense and `width` wide, are aligned to 16 bytes, and have
// the 16-bit type unless said otherwise.
struct EmbeddingArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;  // a multiple of 8, at most 16,384
  const std::int32_t* tokens = nullptr;
  const void* table = nullptr;
  const float* table_scales = nullptr;   // if given, the table has 8 bits and a scale for each row
  const void* position_table = nullptr;  // optional
  const std::int32_t* positions = nullptr;
  void* output = nullptr;
  std::int32_t first_token = 0;
  std::int32_t table_rows = INT32_MAX;
  float scale = 1;
  bool fp8_table = false;            // whether those 8 bits are E4M3, and not int8
  std::int32_t second_text_bit = 0;  // it is no part of a token's id, but adds the bias
  const float* second_text_bias = nullptr;
};

void launch_embedding(const EmbeddingArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
