// The grouped product, for every card. A block takes one tile of one expert's output, and adds up
// all of K in one pass, so every tile gives a row the same bits.
#include "experts/feed.cuh"
#include "experts/gating.cuh"
#include "experts/stages.h"

namespace trtstack::cuda::experts {
namespace {

using weight_only::Segments;

// From one expert's array to the next one's, where they are stacked.
struct ExpertBytes {
  std::int64_t data;
  std::int64_t scales;  // and zero points
};

struct GroupedProblem {
  weight_only::NarrowProblem first;  // the first expert's weight, and the rows of all
  ExpertBytes strides;
  const ExpertArrays* table;
  const SlotTile* tiles;
  const std::int32_t* slot_rows;  // given to gate_up alone
  Gating gating;
};

template <typename Format, typename Shape>
using Pipeline = weight_only::sm80::Pipeline<Format, Shape, Feed<Format, Shape>>;

// The rounded sums pass through shared memory, over the stages, so that whole rows go out at once.
template <typename Shape>
struct OutputTile {
  static constexpr int kVectors = Shape::kColumns / kVectorSize;
  uint4 rows[Shape::kRows][kVectors + 1];  // the odd length spreads a column over the banks
};

__device__ __forceinline__ ExpertProblem problem_of(const GroupedProblem& all, SlotTile tile) {
  ExpertProblem problem{all.first};
  NarrowWeight& weight = problem.weight;
  if (all.table != nullptr) {
    const ExpertArrays arrays = all.table[tile.expert];
    weight.data = arrays.data;
    weight.scales = arrays.scales;
    weight.zero_points = arrays.zero_points;
    weight.row_scales = arrays.row_scales;
    weight.levels = arrays.levels;
  } else {
    const auto own = [&](const void* first, std::int64_t stride) -> const void* {
      return first != nullptr ? static_cast<const char*>(first) + tile.expert * stride : nullptr;
    };
    weight.data = own(weight.data, all.strides.data);
    weight.scales = own(weight.scales, all.strides.scales);
    weight.zero_points = own(weight.zero_points, all.strides.scales);
    weight.row_scales = static_cast<const float*>(own(weight.row_scales, 4 * problem.n));
  }
  problem.rows = tile.num_slots;
  problem.output =
      static_cast<std::uint16_t*>(problem.output) + tile.first_slot * problem.output_stride;
  if (all.slot_rows != nullptr) {
    problem.input_rows = all.slot_rows + tile.first_slot;
  } else {
    problem.input =
        static_cast<const std::uint16_t*>(problem.input) + tile.first_slot * problem.input_stride;
  }
  return problem;
}

template <typename Format, typename Shape>
__device__ __forceinline__ void round_sums(OutputTile<Shape>& tile, typename Shape::Sums& sums,
                                           const ExpertProblem& problem, TileOrigin origin,
                                           int warp) {
  GemmProblem to_tile;
  to_tile.type = weight_only::kHalfType<typename Format::Element>;
  to_tile.rows = Shape::kRows;
  to_tile.n = problem.n - origin.column;
  to_tile.output = tile.rows;
  to_tile.output_stride = sizeof(tile.rows[0]) / 2;
  const float* scales = Format::sum_scales(problem.weight);
  if (scales != nullptr) scales += origin.column;
#pragma unroll
  for (int f = 0; f < Shape::kFragments; ++f) {
    const TileOrigin within{0, (warp * Shape::kFragments + f) * kFragmentColumns};
    FragmentWriter(to_tile, scales, within).write(to_tile, sums[f], [](int, int) { return 1.0F; });
  }
}

// Writes the tile, or for kGated the half as wide result of its gates.
template <typename T, typename Shape, bool kGated>
__device__ __forceinline__ void write_tile(const OutputTile<Shape>& tile,
                                           const ExpertProblem& problem, TileOrigin origin,
                                           const Gating& gating, int expert) {
  constexpr int kTaken = kGated ? 2 : 1;  // vectors of the tile, for one of the output
  constexpr int kVectors = OutputTile<Shape>::kVectors / kTaken;
  const int vector = static_cast<int>(threadIdx.x % kVectors);
  const int column = origin.column / kTaken + vector * kVectorSize;
  if (column * kTaken >= problem.n) return;
  const int rows = min(Shape::kRows, problem.rows - origin.row);
  T* output = static_cast<T*>(problem.output) + origin.row * problem.output_stride + column;
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x / kVectors); row < rows;
       row += Shape::kWarps * kWarpSize / kVectors) {
    uint4& result = *reinterpret_cast<uint4*>(output + row * problem.output_stride);
    if constexpr (kGated) {
      result = gate_vector<T>(gating, &tile.rows[row][2 * vector], expert,
                              problem.input_rows + origin.row + row, column);
    } else {
      const uint4 sums = tile.rows[row][vector];
      result = problem.input_rows != nullptr ? activate_vector<T>(gating, sums) : sums;
    }
  }
}

// Left to itself, ptxas spills from the taller tile of four bits to fit a third block, for which
// sm_80 and sm_89 have no shared memory anyway. 0 leaves it the choice.
template <typename Format, typename Shape>
constexpr int kLeastBlocks =
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
    Format::kInt4 && Shape::kRows > kFewRows ? 2 : 0;
#else
    0;
#endif

template <typename Format, typename Shape>
__global__ void __launch_bounds__(Shape::kWarps* kWarpSize, (kLeastBlocks<Format, Shape>))
    experts_product(const GroupedProblem all) {
  using T = typename Format::Element;
  using Stages = typename Pipeline<Format, Shape>::Stages;
  allow_next_kernel();
  const int block = static_cast<int>(blockIdx.x);
  const int across = ceil_div(all.first.n, Shape::kColumns);
  wait_for_previous_kernel();
  const SlotTile tile = all.tiles[block / across];
  if (tile.num_slots == 0) return;

  // An expert's blocks go down its rows first, so those that share weights run side by side.
  const int down = ceil_div(tile.num_slots, Shape::kRows);
  const int within = block - tile.first_tile * across;
  const TileOrigin origin{within % down * Shape::kRows, within / down * Shape::kColumns};
  const ExpertProblem problem = problem_of(all, tile);
  const int warp = warp_index();
  Pipeline<Format, Shape> pipeline(problem, origin, *shared_memory<Stages>(), 0, warp);
  pipeline.start();
  typename Shape::Sums sums = {};
  pipeline.add_steps(sums, Shape::steps(problem));

  static_assert(sizeof(OutputTile<Shape>) <= sizeof(Stages));
  OutputTile<Shape>& output = *shared_memory<OutputTile<Shape>>();
  __syncthreads();
  round_sums<Format, Shape>(output, sums, problem, origin, warp);
  __syncthreads();
  if (all.slot_rows != nullptr && all.gating.gate.is_gated) {
    write_tile<T, Shape, true>(output, problem, origin, all.gating, tile.expert);
  } else {
    write_tile<T, Shape, false>(output, problem, origin, all.gating, tile.expert);
  }
}

template <typename Format, int kWarps, int kFragments, int kRows, int kTiles>
void launch_tiles(const GroupedProblem& all, int max_tiles, cudaStream_t stream) {
  using Shape = weight_only::Shape<Segments::kOnlyOne, kWarps, kFragments, kRows, kTiles>;
  launch(experts_product<Format, Shape>,
         {dim3(max_tiles * ceil_div(all.first.n, Shape::kColumns)), dim3(kWarps * kWarpSize),
          sizeof(typename Pipeline<Format, Shape>::Stages)},
         stream, all);
}

ExpertBytes strides_of(const Product& product) {
  const std::int64_t n = product.n;
  const std::int64_t k = product.k;
  if (!product.weights.format) return {2 * n * k, 0};
  const WeightFormat format = *product.weights.format;
  return {static_cast<std::int64_t>(weight_data_bytes(format, n, k)),
          static_cast<std::int64_t>(weight_scale_bytes(format, n, k, product.weights.group_size))};
}

}  // namespace

void launch_product(const Product& product, const Routing& routing, cudaStream_t stream) {
  const ExpertWeights& weights = product.weights;
  const GemmProblem gemm{.type = product.type,
                         .n = product.n,
                         .k = product.k,
                         .input = product.input,
                         .input_stride = product.k,
                         .output = product.output,
                         .output_stride = product.is_gate_up ? product.gating.width : product.n};
  const NarrowWeight first{weights.format.value_or(WeightFormat{}),
                           weights.first.data,
                           weights.first.scales,
                           weights.first.zero_points,
                           weights.group_size,
                           weights.first.row_scales,
                           weights.first.levels};
  const GroupedProblem all{.first = {gemm, first, product.k, weight_only::group_shift_of(first)},
                           .strides = strides_of(product),
                           .table = weights.table,
                           .tiles = routing.tiles,
                           .slot_rows = product.is_gate_up ? routing.slot_rows : nullptr,
                           .gating = product.gating};
  const auto run = [&]<typename Format>() {
    if constexpr (has_every_tile(weight_only::kHalfType<typename Format::Element>)) {
      if (routing.tile_rows == kSomeRows) {
        return launch_tiles<Format, 4, 2, kSomeRows, 1>(all, routing.max_tiles, stream);
      }
      if constexpr (!Format::kInt4 && !Format::kHasBlocks) {
        if (routing.tile_rows == kManyRows) {
          return launch_tiles<Format, 8, 2, kManyRows, 1>(all, routing.max_tiles, stream);
        }
      }
    }
    launch_tiles<Format, 4, 1, kFewRows, 2>(all, routing.max_tiles, stream);
  };
  if (weights.format) {
    using enum WeightFormat;
    return weight_only::with_format<kInt4, kInt8, kE4m3, kLut4, kFp4, kBlockE4m3>(all.first, run);
  }
  dispatch(product.type, [&]<typename T>() { run.template operator()<WideFormat<T>>(); });
}

}  // namespace trtstack::cuda::experts
