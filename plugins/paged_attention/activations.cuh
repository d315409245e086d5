// Reading and rotating qkv, and rounding the output.
#pragma once

#include <cstdint>

#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "paged_attention/kernels.h"

namespace trtstack::cuda::attention {

// A 16-bit cache has the activations' type. An 8-bit cache's kernels serve both types.
template <typename F>
__device__ __forceinline__ float4 unpack_activations(const KernelArguments& args, uint2 quad) {
  using T = typename F::Operand;
  const bool widen_bfloat16 = F::kFp8 && args.bfloat16;
  const float2 a = widen_bfloat16 ? unpack_pair<__nv_bfloat16>(quad.x) : unpack_pair<T>(quad.x);
  const float2 b = widen_bfloat16 ? unpack_pair<__nv_bfloat16>(quad.y) : unpack_pair<T>(quad.y);
  return {a.x, a.y, b.x, b.y};
}

// Adding zero drops the sign of a zero, which tiles that are masked for a row could change.
template <typename F>
__device__ __forceinline__ std::uint32_t pack_output(const KernelArguments& args, float first,
                                                     float second, float factor) {
  first = fmaf(first, factor, 0);
  second = fmaf(second, factor, 0);
  return F::kFp8 && args.bfloat16 ? pack_pair<__nv_bfloat16>(first, second)
                                  : pack_pair<typename F::Operand>(first, second);
}

// A thread's share of a head: two runs of four dimensions, which rotate into each other.
inline constexpr int kPieceSize = 8;

__device__ __forceinline__ int piece_dimension(const KernelArguments& args, int piece, int run) {
  return 4 * piece < args.rope_pairs ? 4 * piece + run * args.rope_pairs : 8 * piece + 4 * run;
}

// A piece as loaded. Loading is apart from rotating so that many loads can be in flight.
struct Piece {
  uint2 runs[2];
  float4 cos;
  float4 sin;
};

// The step's activations from some row on.
template <typename F>
class Rows {
 public:
  __device__ __forceinline__ Rows(const KernelArguments& args, std::int64_t first)
      : args_(args),
        qkv_(args.qkv + first * args.qkv_stride),
        rope_table_(args.rope_table + first * 2 * args.rope_pairs),
        output_(args.output + first * args.output_stride) {}

  // `head` counts through Q, K and V.
  __device__ __forceinline__ Piece load(unsigned row, unsigned head, int piece,
                                        bool rotated) const {
    const auto run = [&](int index) {
      const std::uint16_t* first = opaque(qkv_ + piece_dimension(args_, piece, index));
      return *reinterpret_cast<const uint2*>(first +
                                             (row * args_.qkv_stride + head * F::kHeadSize));
    };
    const auto angles = [&](int offset) {
      const float* first = opaque(rope_table_ + (4 * piece + offset));
      return *reinterpret_cast<const float4*>(first + row * 2 * args_.rope_pairs);
    };
    Piece loaded{{run(0), run(1)}, {1, 1, 1, 1}, {0, 0, 0, 0}};
    if (rotated && 4 * piece < args_.rope_pairs) {
      loaded.cos = angles(0);
      loaded.sin = angles(args_.rope_pairs);
    }
    return loaded;
  }

  __device__ __forceinline__ std::uint16_t* output(unsigned row, unsigned head,
                                                   unsigned dimension) const {
    return output_ + (row * args_.output_stride + head * F::kHeadSize + dimension);
  }

 private:
  const KernelArguments& args_;
  const std::uint16_t* qkv_;
  const float* rope_table_;
  std::uint16_t* output_;
};

// Calls store(dimension, four values) for each run.
template <typename F, typename Store>
__device__ __forceinline__ void rotate(const KernelArguments& args, const Piece& loaded, int piece,
                                       Store store) {
  const auto mix = [&](float4 own, float4 other, float sign) {
    return float4{fmaf(own.x, loaded.cos.x, __fmul_rn(sign * other.x, loaded.sin.x)),
                  fmaf(own.y, loaded.cos.y, __fmul_rn(sign * other.y, loaded.sin.y)),
                  fmaf(own.z, loaded.cos.z, __fmul_rn(sign * other.z, loaded.sin.z)),
                  fmaf(own.w, loaded.cos.w, __fmul_rn(sign * other.w, loaded.sin.w))};
  };
  const float4 low = unpack_activations<F>(args, loaded.runs[0]);
  const float4 high = unpack_activations<F>(args, loaded.runs[1]);
  store(piece_dimension(args, piece, 0), mix(low, high, -1));
  store(piece_dimension(args, piece, 1), mix(high, low, 1));
}

}  // namespace trtstack::cuda::attention
