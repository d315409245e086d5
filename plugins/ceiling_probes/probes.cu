#include <cstdint>
#include <stdexcept>
#include <string>

#include "ceiling_probes/probes.h"
#include "common/device_properties.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 8;  // that a thread has in flight

__global__ void read_probe_kernel(const uint4* data, std::uint32_t* sink) {
  wait_for_previous_kernel();
  data += std::size_t{blockIdx.x} * kLoads * kThreads + threadIdx.x;
  uint4 loaded[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) loaded[i] = load_streaming(data + i * kThreads);
  std::uint32_t odd_bits = 0;
#pragma unroll
  for (const uint4& words : loaded) odd_bits ^= words.x ^ words.y ^ words.z ^ words.w;
  if (odd_bits != 0) *sink = odd_bits;
}

}  // namespace

void launch_read_probe(const void* data, std::size_t bytes, void* sink, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>(bytes / (sizeof(uint4) * kLoads * kThreads));
  launch(read_probe_kernel, {dim3(blocks), dim3(kThreads)}, stream, static_cast<const uint4*>(data),
         static_cast<std::uint32_t*>(sink));
}

ProductProbes product_probes() {
  const int sm = current_device_properties().sm;
#if TRTSTACK_HOPPER_KERNELS
  if (sm == 90) return product_probes_sm90();
#endif
#if TRTSTACK_OTHERS_KERNELS
  if (sm != 90) return product_probes_sm80();
#endif
  throw std::runtime_error("this build has no kernels for sm_" + std::to_string(sm));
}

}  // namespace trtstack::cuda
