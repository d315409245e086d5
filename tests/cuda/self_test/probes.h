// Small kernels with which the emulator is tested. Each is correct unless it is given a fault.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace trtstack::cuda::test {

enum class Fault : std::uint8_t {
  kNone,
  kSwappedFragment,
  kMissingAsyncWait,
  kMissingBarrier,
  kMissingWarpBarrier,
  kDivergentBarrier,
  kDeadlock,
  kBlockIndexOffByOne,
  kSharedOverrun,
  kMisalignedLoad,
  kMisalignedCopy,
  kNoWait,
  kReadBeforeWait,
  kWriteBeforeWait,
};

// c[16, 8] = a[16, 16] * b[16, 8], all row-major, on the tensor cores. The product is computed
// twice, with b transposed by ldmatrix and by movmatrix, into c[0] and c[1].
void multiply_tile(const __half* a, const __half* b, float* c, Fault fault);

// Reverses each run of kRunLength values through shared memory.
inline constexpr int kRunLength = 128;
void reverse_runs(const int* in, int* out, int runs, Fault fault, cudaStream_t stream = nullptr);

// Writes `value` to out[index], from a block of any size.
void store(int* out, std::int64_t index, int value, cudaStream_t stream, unsigned threads = 32,
           std::size_t shared_bytes = 0);

// Two warps' results of the shuffles, votes and reductions: out[64].
struct Exchanges {
  int broadcast, butterfly, up, down, block_sum, odd_threads;
  unsigned ballot;
};
void exchange(Exchanges* out);

// All 256 e4m3 values as half, by shifts (out[0]) and as the toolkit converts them (out[1]).
void widen_e4m3(std::uint16_t* out);

}  // namespace trtstack::cuda::test
