#include <cstdint>

#include "ceiling_probes/probes.h"
#include "common/device_properties.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace trtstack::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kSums = 8;  // independent ones, to hide the instruction's latency

__global__ void mma_probe_kernel(int rounds, std::uint32_t word, float* sink) {
  wait_for_previous_kernel();
  const std::uint32_t a[4] = {word, word, word, word};
  float sums[kSums][4] = {};
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) mma_m16n8k16<__half>(sums[i], a, word, word + i);
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < 4 * kSums; ++i) total += sums[i / 4][i % 4];
  if (total < 0) *sink = total;
}

double launch_mma_probe(int rounds, void* sink, cudaStream_t stream) {
  const int blocks = current_device_properties().multiprocessors;
  launch(mma_probe_kernel, {dim3(blocks), dim3(32 * kWarps)}, stream, rounds, 0x2C352E66U,
         static_cast<float*>(sink));
  return 2.0 * 16 * 8 * 16 * kSums * kWarps * blocks * rounds;
}

}  // namespace

ProductProbes product_probes_sm80() { return {.sixteen_bit = launch_mma_probe}; }

}  // namespace trtstack::cuda
