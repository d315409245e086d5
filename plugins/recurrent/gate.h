#pragma once

#include <cuda_runtime_api.h>

#include "activation/activation.h"
#include "common/half_type.h"

namespace trtstack::cuda {

// The plan's GateOp says what is computed. Arrays are dense, and aligned to 16 bytes.
struct GateArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;  // a multiple of 8
  ActivationFunction activation = ActivationFunction::kIdentity;
  const float* norm_scale = nullptr;  // optional; the next three go with it
  int norm_size = 0;                  // a multiple of 8
  float epsilon = 0;
  bool norm_follows_gate = false;
  int scalar_stride = 0;  // above 0, `gate` is float32, with a row's one number so far apart
  const void* input = nullptr;
  const void* gate = nullptr;
  void* output = nullptr;
};

void launch_gate(const GateArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
