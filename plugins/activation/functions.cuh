// The activation functions, on one vector.
#pragma once

#include <cstdint>

#include "activation/activation.h"
#include "common/numeric.cuh"
#include "common/ptx.cuh"

namespace trtstack::cuda {

__device__ __forceinline__ float times_sigmoid(float x, float argument) {
  return __fdividef(x, 1 + fast_exp2(-kLog2E * argument));
}

template <typename Function>
__device__ __forceinline__ void transform(float (&values)[kVectorSize], Function function) {
#pragma unroll
  for (float& value : values) value = function(value);
}

__device__ __forceinline__ void activate(ActivationFunction function,
                                         float (&values)[kVectorSize]) {
  constexpr float kInverseRoot2 = 0.7071067812F;
  constexpr float kRoot8OverPi = 1.5957691216F;  // 1 + tanh(u) is 2 * sigmoid(2u)
  switch (function) {
    case ActivationFunction::kIdentity:
      return;
    case ActivationFunction::kSilu:
      return transform(values, [](float x) { return times_sigmoid(x, x); });
    case ActivationFunction::kGeluTanh:
      return transform(values, [](float x) {
        return times_sigmoid(x, kRoot8OverPi * x * fmaf(0.044715F * x, x, 1));
      });
    case ActivationFunction::kGelu:
      return transform(values, [](float x) { return 0.5F * x * (1 + erff(x * kInverseRoot2)); });
    case ActivationFunction::kRelu:
      return transform(values, [](float x) { return x < 0 ? 0 : x; });
    case ActivationFunction::kSquaredRelu:
      return transform(values, [](float x) { return x < 0 ? 0 : x * x; });
    case ActivationFunction::kSigmoid:
      return transform(values, [](float x) { return times_sigmoid(1, x); });
  }
}

// Each word of the 32 bytes at `pairs` is a gate and the value that it scales.
template <typename T>
__device__ __forceinline__ void load_gated(const uint4* pairs, float (&gates)[kVectorSize],
                                           float (&ups)[kVectorSize]) {
  const uint4 low = pairs[0];
  const uint4 high = pairs[1];
  const std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) {
    const float2 pair = unpack_pair<T>(words[j]);
    gates[j] = pair.x;
    ups[j] = pair.y;
  }
}

}  // namespace trtstack::cuda
