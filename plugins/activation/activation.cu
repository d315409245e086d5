#include "activation/activation.h"
#include "common/row_tile.cuh"
#include "common/row_width.h"

namespace trtstack::cuda {
namespace {

// Vectors for each thread. Fewer give more threads, so the larger serves only rows that need it.
constexpr int kFewVectors = 2;
constexpr int kManyVectors = 7;  // 8 spill on sm_100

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

template <typename T, int kVectors>
__global__ void __launch_bounds__(kMaxRowThreads)
    activation_kernel(const ActivationArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const auto* input = static_cast<const uint4*>(arguments.input);
  RowTile<T, kVectors> row(arguments.width);
  row.for_each([&](int i, int, std::int64_t index) {
    float values[kVectorSize];
    float ups[kVectorSize] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (arguments.gated) {
      load_gated<T>(input + 2 * index, values, ups);
    } else {
      unpack_vector<T>(input[index], values);
    }
    activate(arguments.function, values);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) values[j] *= ups[j];
    row.set(i, values);
  });
  row.store(arguments.output);
}

template <typename T, int kVectors>
void launch_with(const ActivationArguments& arguments, cudaStream_t stream) {
  using Row = RowTile<T, kVectors>;
  check_row_width("an activation", arguments.width, Row::kMaxWidth);
  launch(activation_kernel<T, kVectors>, Row::shape(arguments.rows, arguments.width), stream,
         arguments);
}

}  // namespace

void launch_activation(const ActivationArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    if (arguments.width <= RowTile<T, kFewVectors>::kMaxWidth) {
      launch_with<T, kFewVectors>(arguments, stream);
    } else {
      launch_with<T, kManyVectors>(arguments, stream);
    }
  });
}

}  // namespace trtstack::cuda
