// Reductions whose order depends on the block's size alone. Every thread gets the same bits.
#pragma once

#include <cmath>

namespace trtstack::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xFFFFFFFFU;

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Ignores NaN.
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  template <typename Integer>
  __device__ Integer operator()(Integer a, Integer b) const {
    return a > b ? a : b;
  }
};

// Over each aligned group of kWidth lanes. The whole warp calls it; `combine` is commutative.
template <int kWidth = kWarpSize, typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

// Over a one-dimensional block of whole warps. `scratch` is shared memory with room for one T for
// each warp, and is free again on return.
template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine, T* scratch) {
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarpSize == 0) scratch[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = scratch[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, scratch[warp]);
  }
  __syncthreads();
  return value;
}

}  // namespace trtstack::cuda
