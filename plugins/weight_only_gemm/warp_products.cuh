#pragma once

#include <cstdint>

#include "weight_only_gemm/tile_sums.cuh"

namespace trtstack::cuda::weight_only {

// Adds one stage's products with mma.sync. `warp` counts within the team.
template <typename Format, typename Shape, typename WeightStage>
__device__ __forceinline__ void add_warp_products(
    typename Shape::Sums& sums, const NarrowProblem& problem, const WeightStage& stage,
    SwizzledTile<Shape::kRows> (&input)[Shape::kTiles], int warp) {
  constexpr int kFragments = Shape::kFragments;
#pragma unroll
  for (int tile = 0; tile < Shape::kTiles; ++tile) {
    typename Format::Tile narrow[kFragments];
#pragma unroll
    for (int f = 0; f < kFragments; ++f) narrow[f] = {stage, problem, warp * kFragments + f, tile};
#pragma unroll
    for (int step = 0; step < kStepsPerTile; step += 2) {
      std::uint32_t a[2][kFragments][4];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) narrow[i / 2].widen(step + i % 2, a[i % 2][i / 2]);
#pragma unroll
      for (int rows = 0; rows < Shape::kRows / kFragmentRows; ++rows) {
        std::uint32_t b[4];
        ldmatrix_x4(b, input[tile].at(lane_index() % 8, 2 * step + lane_index() / 8, rows));
#pragma unroll
        for (int i = 0; i < 2 * kFragments; ++i) {
          const int half = i / kFragments;
          mma_m16n8k16<typename Format::Element>(
              sums[i % kFragments][rows], a[half][i % kFragments], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }
}

}  // namespace trtstack::cuda::weight_only
