#pragma once

#include <cuda_runtime_api.h>

#include "activation/activation.h"
#include "common/half_type.h"
#include "recurrent/state_step.h"

namespace trtstack::cuda {

// The plan's ConvolutionOp says what is computed. Arrays are aligned to 16 bytes.
struct ConvolutionArguments {
  static constexpr int kTaps = 4;

  HalfType type = HalfType::kFloat16;
  int width = 0;  // a multiple of 8
  ActivationFunction activation = ActivationFunction::kIdentity;
  const float* taps[kTaps] = {};
  const float* bias = nullptr;  // optional
  const void* input = nullptr;
  void* output = nullptr;
  StatePart state;
  StateStep step;
};

void launch_convolution(const ConvolutionArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
