// How narrow weights lie in shared memory, and how a lane widens them into mma fragments.
//
// A stage holds kTiles times 64 inputs of kFragments times 16 columns. Every format puts input i of
// a step where the instruction expects input i, so the activations are read in their own order, by
// ldmatrix or by wgmma.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/gemm_tile.cuh"
#include "weight_only_gemm/narrow_problem.h"

namespace trtstack::cuda::weight_only {

inline constexpr int kTileInputs = 64;

template <typename T>
inline constexpr bool kIsFloat16 = std::is_same_v<T, __half>;

// A pair of the number whose last mantissa bit is worth one: 1024 in float16, 128 in bfloat16.
// Putting an integer into those bits adds it, with no conversion instruction.
template <typename T>
inline constexpr std::uint32_t kMagic = kIsFloat16<T> ? 0x64006400 : 0x43004300;

template <typename T>
__device__ __forceinline__ Pair<T> plus_magic(std::uint32_t bits, std::uint32_t mask) {
  return bit_cast<Pair<T>>(lop3<(0xF0 & 0xCC) | 0xAA>(bits, mask, kMagic<T>));
}

template <typename T>
__device__ __forceinline__ Pair<T> pair_of(std::uint32_t bits) {
  return bit_cast<Pair<T>>(bits * 0x00010001U);
}

template <int kFragments, int kTiles>
struct alignas(128) Int4Stage {
  // One group of one fragment. A word serves columns c and c + 8.
  using Group = std::uint32_t[8];

  uint4 words[kFragments][kTiles][kWarpSize];
  // Both are [kFragments][groups(problem)].
  alignas(128) Group scales[kFragments * 2 * kTiles];
  alignas(128) Group zero_points[kFragments * 2 * kTiles];

  static __host__ __device__ constexpr int groups(const NarrowProblem& problem) {
    return ((kTiles * kTileInputs - 1) >> problem.group_shift) + 1;
  }
};

// What a lane holds of one fragment's tile.
template <typename T>
class Int4Tile {
 public:
  Int4Tile() = default;

  template <typename Stage>
  __device__ __forceinline__ Int4Tile(const Stage& stage, const NarrowProblem& problem,
                                      int fragment, int tile)
      : words_(stage.words[fragment][tile][lane_index()]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group =
          fragment * Stage::groups(problem) + ((2 * tile + half) * 32 >> problem.group_shift);
      scales_[half] = bit_cast<Pair<T>>(stage.scales[group][lane_index() / 4]);
      const std::uint32_t zero_points =
          problem.weight.zero_points != nullptr ? stage.zero_points[group][lane_index() / 4] : 0;
      // Minus what widen() makes of a stored 8: -1032 and -72, or -136 twice.
      const auto origins = bit_cast<Pair<T>>(kIsFloat16<T> ? 0xD480E408U : 0xC308C308U);
      offsets_[half] = __hsub2(origins, bit_cast<Pair<T>>(zero_points));
    }
  }

  // (value - zero point) is exact, and the product with the scale is rounded once.
  __device__ __forceinline__ void widen(int step, std::uint32_t (&a)[4]) const {
    const std::uint32_t words[] = {words_.x, words_.y, words_.z, words_.w};
    const Pair<T> scales = scales_[step / 2];
    const Pair<T> offsets = offsets_[step / 2];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const std::uint32_t bytes = words[step] >> (4 * i);
      const Pair<T> first = __hadd2(plus_magic<T>(bytes, 0x000F000F), both(offsets.x));
      Pair<T> second;
      if constexpr (kIsFloat16<T>) {
        // The mantissa has room for the high nibble where it lies: (1024 + 16 q) / 16 = 64 + q.
        second = __hfma2(plus_magic<T>(bytes, 0x00F000F0), pair_of<T>(0x2C00), both(offsets.y));
      } else {
        second = __hadd2(plus_magic<T>(bytes >> 4U, 0x000F000F), both(offsets.y));
      }
      a[i] = bit_cast<std::uint32_t>(__hmul2(first, both(scales.x)));
      a[i + 1] = bit_cast<std::uint32_t>(__hmul2(second, both(scales.y)));
    }
  }

 private:
  static __device__ __forceinline__ Pair<T> both(T value) { return {value, value}; }

  uint4 words_;
  Pair<T> scales_[2];
  Pair<T> offsets_[2];
};

// Row-major int8 or E4M3. A chunk is one step of one column, and column c keeps step s at place
// s ^ (c / 2 % 4), which spreads eight columns over all banks.
template <int kFragments, int kTiles>
struct alignas(512) ByteStage {
  uint4 chunks[kTiles][kFragments * kFragmentColumns][kStepsPerTile];
};

// Widening is exact; the scales wait until the sums are complete.
template <WeightFormat kFormat, typename T>
class ByteTile {
 public:
  ByteTile() = default;

  template <typename Stage>
  __device__ __forceinline__ ByteTile(const Stage& stage, const NarrowProblem& /*problem*/,
                                      int fragment, int tile)
      : chunks_(stage.chunks[tile][fragment * kFragmentColumns + lane_index() / 4]),
        swizzle_(lane_index() / 8),
        selector_(0x9180 + 0x2222 * (lane_index() % 4)) {}

  __device__ __forceinline__ void widen(int step, std::uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 chunk = chunks_[i * 8 * kStepsPerTile + (step ^ swizzle_)];
      a[i] = convert(prmt(chunk.x, chunk.y, selector_));
      a[i + 2] = convert(prmt(chunk.z, chunk.w, selector_));
    }
  }

 private:
  // From two bytes, each with its sign spread over a half of the word.
  static __device__ __forceinline__ std::uint32_t convert(std::uint32_t bytes) {
    if constexpr (kFormat == WeightFormat::kInt8) {
      return bit_cast<std::uint32_t>(
          __hsub2(plus_magic<T>(bytes, 0x007F007F), plus_magic<T>(bytes, 0x00800080)));
    } else {
      // Moves the fields into place, and mends the exponent's bias by 2^8 or 2^120.
      const std::uint32_t fields =
          kIsFloat16<T> ? (bytes << 7U) & 0xBF80BF80U : (bytes << 4U) & 0x87F087F0U;
      return bit_cast<std::uint32_t>(
          __hmul2(bit_cast<Pair<T>>(fields), pair_of<T>(kIsFloat16<T> ? 0x5C00 : 0x7B80)));
    }
  }

  const uint4* chunks_;
  int swizzle_;
  std::uint32_t selector_;
};

template <WeightFormat kWeightFormat, typename T>
struct Format {
  static constexpr bool kInt4 = kWeightFormat == WeightFormat::kInt4;
  using Element = T;
  using Tile = std::conditional_t<kInt4, Int4Tile<T>, ByteTile<kWeightFormat, T>>;
  template <int kFragments, int kTiles>
  using Stage =
      std::conditional_t<kInt4, Int4Stage<kFragments, kTiles>, ByteStage<kFragments, kTiles>>;
};

// Runs body<Format>() for the problem's weight and activations.
template <typename Body>
void with_format(const NarrowProblem& problem, Body body) {
  dispatch(problem.type, [&]<typename T>() {
    switch (problem.weight.format) {
      case WeightFormat::kInt4:
        return body.template operator()<Format<WeightFormat::kInt4, T>>();
      case WeightFormat::kInt8:
        return body.template operator()<Format<WeightFormat::kInt8, T>>();
      case WeightFormat::kE4m3:
        return body.template operator()<Format<WeightFormat::kE4m3, T>>();
    }
  });
}

}  // namespace trtstack::cuda::weight_only
