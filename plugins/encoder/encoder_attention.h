#pragma once

#include <cuda_runtime_api.h>

#include "common/half_type.h"
#include "encoder/slices.h"

namespace trtstack::cuda {

// Every row attends to all of its slice. A slice's bits do not depend on the others.
struct EncoderAttention {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  Slices slices;
  int num_heads = 0;
  int head_size = 0;  // a multiple of 8, up to 128
  float scale = 0;
  const void* qkv = nullptr;  // [rows, 3, heads, head size]
  void* output = nullptr;     // [rows, heads, head size]
};

void launch_encoder_attention(const EncoderAttention& attention, cudaStream_t stream);

}  // namespace trtstack::cuda
