// Conversions between float and the narrow types. T is __half or __nv_bfloat16. A pair is two
// values in one word, the first in the low half. Everything rounds to nearest even.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace trtstack::cuda {

inline constexpr float kMaxE4m3 = 448;
inline constexpr float kLog2E = 1.4426950408889634F;

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer a, std::type_identity_t<Integer> b) {
  return (a + b - 1) / b;
}

template <typename To, typename From>
__host__ __device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

__device__ __forceinline__ float to_float(__half value) { return __half2float(value); }
__device__ __forceinline__ float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

template <typename T>
__device__ __forceinline__ std::uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<std::uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<std::uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

template <typename T>
__device__ __forceinline__ float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(bit_cast<__half2>(pair));
  } else {
    return {bit_cast<float>(pair << 16U), bit_cast<float>(pair & 0xFFFF0000U)};
  }
}

// A vector is the eight 16-bit values of one 16-byte load or store.
inline constexpr int kVectorSize = 8;

template <typename T>
__device__ __forceinline__ uint4 pack_vector(const float (&values)[kVectorSize]) {
  return {pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
          pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7])};
}

template <typename T>
__device__ __forceinline__ void unpack_vector(uint4 vector, float (&values)[kVectorSize]) {
  const std::uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < kVectorSize / 2; ++i) {
    const float2 pair = unpack_pair<T>(pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ __forceinline__ void load_floats(const float* array, int vector,
                                            float (&values)[kVectorSize]) {
  const float4 low = reinterpret_cast<const float4*>(array)[2 * vector];
  const float4 high = reinterpret_cast<const float4*>(array)[2 * vector + 1];
  const float loaded[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) values[j] = loaded[j];
}

// Saturates at kMaxE4m3. The first value is in the low byte.
__device__ __forceinline__ std::uint16_t pack_e4m3_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2(float2{first, second}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint2 pack_e4m3_vector(const float (&values)[kVectorSize]) {
  const auto word = [&](int i) {
    return pack_e4m3_pair(values[i], values[i + 1]) |
           (std::uint32_t{pack_e4m3_pair(values[i + 2], values[i + 3])} << 16U);
  };
  return {word(0), word(4)};
}

// For cards with no FP8 instructions: moves the fields into place, then mends the exponent's bias.
// Exact for every finite value; NaN becomes 480.
__device__ __forceinline__ std::uint32_t e4m3_pair_to_half_pair_by_shifts(std::uint16_t pair) {
  const std::uint32_t high_bytes = __byte_perm(pair, 0, 0x1404);
  const std::uint32_t scaled = (high_bytes & 0x80008000U) | ((high_bytes & 0x7F007F00U) >> 1U);
  return bit_cast<std::uint32_t>(__hmul2(bit_cast<__half2>(scaled), __float2half2_rn(256)));
}

// Two e4m3 values as a pair of __half, exactly.
__device__ __forceinline__ std::uint32_t e4m3_pair_to_half_pair(std::uint16_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  return e4m3_pair_to_half_pair_by_shifts(pair);
#else
  return bit_cast<std::uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
#endif
}

}  // namespace trtstack::cuda
