#include <cstdint>

#include "ceiling_probes/probes.h"
#include "common/device_properties.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/wgmma.cuh"

namespace trtstack::cuda {
namespace {

constexpr int kWarpgroups = 2;  // one multiplies while the other waits
constexpr int kThreads = 128 * kWarpgroups;
constexpr int kTileRows = 128;
constexpr int kSteps = 4;
constexpr int kStepBytes = 32;
constexpr int kTileBytes = kTileRows * kSteps * kStepBytes;

// The products are not fenced from the writes to the tile: whatever they find there will do.
template <typename T>
__global__ void __launch_bounds__(kThreads, 1)
    wgmma_probe_kernel(int rounds, std::uint32_t word, float* sink) {
  wait_for_previous_kernel();
  uint4* tile = shared_memory<uint4>();
  for (unsigned i = threadIdx.x; i < kTileBytes / sizeof(uint4); i += kThreads) {
    tile[i] = {word, word, word, word};
  }
  __syncthreads();
  const std::uint32_t a[4] = {word, word, word, word};
  float sums[kTileRows / 8][4] = {};
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    wgmma_pin(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) wgmma<T>(sums, a, tile, step);
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_pin(sums);
  }
  if (sums[0][0] < 0) *sink = sums[0][0];
}

template <typename T>
double launch_wgmma_probe(int rounds, void* sink, cudaStream_t stream) {
  const int blocks = current_device_properties().multiprocessors;
  launch(wgmma_probe_kernel<T>, {dim3(blocks), dim3(kThreads), kTileBytes}, stream, rounds,
         0x2C352E66U, static_cast<float*>(sink));
  return 2.0 * 64 * kTileBytes / sizeof(T) * kWarpgroups * blocks * rounds;
}

}  // namespace

ProductProbes product_probes_sm90() {
  return {launch_wgmma_probe<__half>, launch_wgmma_probe<__nv_fp8_e4m3>};
}

}  // namespace trtstack::cuda
