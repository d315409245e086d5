#include <stdexcept>
#include <string>

#include "activation/soft_cap.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void soft_cap_kernel(float4* quads, std::int64_t count, float cap, float inverse_cap) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  const auto capped = [&](float value) { return cap * tanhf(value * inverse_cap); };
  const float4 quad = quads[index];
  quads[index] = {capped(quad.x), capped(quad.y), capped(quad.z), capped(quad.w)};
}

}  // namespace

void launch_soft_cap(float* values, std::int64_t count, float cap, cudaStream_t stream) {
  if (count % 4 != 0 || !(cap > 0)) {
    throw std::invalid_argument(
        "soft capping takes a multiple of 4 values and a positive cap, not " +
        std::to_string(count) + " and " + std::to_string(cap));
  }
  if (count == 0) return;
  launch(soft_cap_kernel, {dim3(ceil_div(count / 4, kThreads)), dim3(kThreads)}, stream,
         reinterpret_cast<float4*>(values), count / 4, cap, 1 / cap);
}

}  // namespace trtstack::cuda
