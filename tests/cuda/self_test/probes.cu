#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"
#include "probes.h"

namespace trtstack::cuda::test {
namespace {

__global__ void multiply_tile_kernel(const __half* a, const __half* b, float* c, Fault fault) {
  wait_for_previous_kernel();
  const int lane = threadIdx.x;
  __half* shared_a = shared_memory<__half>();
  __half* shared_b = shared_a + 16 * 16;
  cp_async_16(shared_a + 8 * lane, a + 8 * lane + (fault == Fault::kMisalignedCopy ? 4 : 0));
  if (lane < 16) cp_async_16(shared_b + 8 * lane, b + 8 * lane);
  cp_async_commit();
  fault == Fault::kMissingAsyncWait ? cp_async_wait<1>() : cp_async_wait<0>();
  if (fault != Fault::kMissingWarpBarrier) __syncwarp();

  std::uint32_t a_fragment[4];
  std::uint32_t transposed[2];
  std::uint32_t plain[2];
  const float last = to_float(shared_a[16 * 16 - 1 - lane]);
  ldmatrix_x4(a_fragment, shared_a + lane % 16 * 16 + lane / 16 * 8);
  ldmatrix_x2_trans(transposed, shared_b + lane % 16 * 8);
  ldmatrix_x2(plain, shared_b + lane % 16 * 8);
  if (fault == Fault::kSwappedFragment) {
    const std::uint32_t second = a_fragment[1];
    a_fragment[1] = a_fragment[2];
    a_fragment[2] = second;
  }

  float sums[2][4] = {{0 * last}};  // NaN if another lane's copy had not landed
  mma_m16n8k16<__half>(sums[0], a_fragment, transposed[0], transposed[1]);
  mma_m16n8k16<__half>(sums[1], a_fragment, movmatrix(plain[0]), movmatrix(plain[1]));
  for (int copy = 0; copy < 2; ++copy) {
    for (int i = 0; i < 4; ++i) {
      c[copy * 128 + (lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[copy][i];
    }
  }
}

__global__ void reverse_runs_kernel(const int* in, int* out, Fault fault) {
  const int thread = threadIdx.x;
  const int first = (blockIdx.x + (fault == Fault::kBlockIndexOffByOne ? 1 : 0)) * kRunLength;
  int* shared = shared_memory<int>();
  if (fault == Fault::kNoWait) return;
  if (fault == Fault::kReadBeforeWait) shared[thread] = in[first];
  if (fault == Fault::kWriteBeforeWait) out[first] = 0;
  wait_for_previous_kernel();

  if (fault == Fault::kMisalignedLoad) shared[thread] = reinterpret_cast<const int4*>(in + 1)->x;
  shared[thread + (fault == Fault::kSharedOverrun ? 1 : 0)] = in[first + thread];
  if (fault == Fault::kDeadlock && thread == 0) __syncwarp();
  if (fault == Fault::kDivergentBarrier && thread < kWarpSize) {
    __syncthreads();
  } else if (fault != Fault::kMissingBarrier) {
    __syncthreads();
  }
  out[first + thread] = shared[kRunLength - 1 - thread];
}

__global__ void store_kernel(int* out, std::int64_t index, int value) {
  wait_for_previous_kernel();
  out[index] = value;
}

__global__ void exchange_kernel(Exchanges* out) {
  wait_for_previous_kernel();
  const int thread = threadIdx.x;
  out[thread] = {
      .broadcast = __shfl_sync(kFullWarp, thread, 3, 8),
      .butterfly = __shfl_xor_sync(kFullWarp, thread, 5),
      .up = __shfl_up_sync(kFullWarp, thread, 2, 16),
      .down = __shfl_down_sync(kFullWarp, thread, 2),
      .block_sum = block_reduce(thread, Sum{}, shared_memory<int>()),
      .odd_threads = __syncthreads_count(thread % 2),
      .ballot = __ballot_sync(kFullWarp, thread % 4 == 0),
  };
}

__global__ void widen_e4m3_kernel(std::uint32_t* out) {
  wait_for_previous_kernel();
  const auto pair = static_cast<std::uint16_t>(2 * threadIdx.x | (2 * threadIdx.x + 1) << 8);
  out[threadIdx.x] = e4m3_pair_to_half_pair_by_shifts(pair);
  out[128 + threadIdx.x] = bit_cast<std::uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
}

}  // namespace

void multiply_tile(const __half* a, const __half* b, float* c, Fault fault) {
  launch(multiply_tile_kernel, {1, kWarpSize, 16 * 24 * sizeof(__half)}, nullptr, a, b, c, fault);
}

void reverse_runs(const int* in, int* out, int runs, Fault fault, cudaStream_t stream) {
  launch(reverse_runs_kernel, {dim3(runs), kRunLength, kRunLength * sizeof(int)}, stream, in, out,
         fault);
}

void store(int* out, std::int64_t index, int value, cudaStream_t stream, unsigned threads,
           std::size_t shared_bytes) {
  launch(store_kernel, {1, threads, shared_bytes}, stream, out, index, value);
}

void exchange(Exchanges* out) { launch(exchange_kernel, {1, 64, 2 * sizeof(int)}, nullptr, out); }

void widen_e4m3(std::uint16_t* out) {
  launch(widen_e4m3_kernel, {1, 128}, nullptr, reinterpret_cast<std::uint32_t*>(out));
}

}  // namespace trtstack::cuda::test
