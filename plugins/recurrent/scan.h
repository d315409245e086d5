#pragma once

#include <cuda_runtime_api.h>

#include "common/half_type.h"
#include "recurrent/state_step.h"

namespace trtstack::cuda {

inline constexpr int kScanKeySize = 128;

// The plan's ScanOp says what is computed. Arrays are dense, and aligned to 16 bytes.
struct ScanArguments {
  HalfType type = HalfType::kFloat16;
  bool is_delta = true;  // or else Mamba2
  int num_groups = 0;
  int num_heads = 0;
  int value_size = 0;  // a multiple of 16
  float norm_epsilon = 0;
  float least_step = 0;
  const float* log_decay = nullptr;
  const float* step_bias = nullptr;
  const float* skip = nullptr;  // optional
  const void* qkv = nullptr;
  const float* rates = nullptr;  // of the first token's first head; it need not be aligned
  int rate_stride = 0;
  void* output = nullptr;
  StatePart state;
  StateStep step;
};

void launch_scan(const ScanArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
