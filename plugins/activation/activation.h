// An activation function, its gate and FP8 quantization in one pass.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/half_type.h"
#include "common/row_output.h"

namespace trtstack::cuda {

// The identity with an FP8 output is plain quantization.
enum class ActivationFunction : std::uint8_t {
  kIdentity,
  kSilu,
  kGeluTanh,
  kGelu,
  kRelu,
  kSquaredRelu,
  kSigmoid
};

// output[i] = function(input[i]), or when gated function(input[2i]) * input[2i + 1].
// Matrices are dense, and aligned to 16 bytes.
struct ActivationArguments {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int width = 0;  // of the output: a multiple of 8, at most 57,344
  ActivationFunction function = ActivationFunction::kIdentity;
  bool gated = false;
  const void* input = nullptr;
  RowOutput output;
};

void launch_activation(const ActivationArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
