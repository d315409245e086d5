#include "activation/column_transform.h"
#include "common/row_tile.cuh"
#include "common/row_width.h"

namespace trtstack::cuda {
namespace {

// Vectors for each thread. Gathering waits on memory, so it wants as many threads as fit.
constexpr int kFewVectors = 1;
constexpr int kManyVectors = 8;

__device__ __forceinline__ uint4 gather_vector(const std::uint16_t* row, const uint4* indices) {
  const auto pair = [&](std::uint32_t first, std::uint32_t second) {
    return row[first] | (std::uint32_t{row[second]} << 16U);
  };
  const uint4 low = indices[0];
  const uint4 high = indices[1];
  return {pair(low.x, low.y), pair(low.z, low.w), pair(high.x, high.y), pair(high.z, high.w)};
}

__device__ __forceinline__ void scale_vector(float (&values)[kVectorSize], const float4* scales) {
  const float4 low = scales[0];
  const float4 high = scales[1];
  const float factors[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) values[j] *= factors[j];
}

template <typename T, int kVectors>
__global__ void __launch_bounds__(kMaxRowThreads)
    column_transform_kernel(const ColumnTransformArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const auto* input = static_cast<const std::uint16_t*>(arguments.input) +
                      std::int64_t{blockIdx.x} * arguments.width;
  const auto* permutation = reinterpret_cast<const uint4*>(arguments.permutation);
  const auto* scales = reinterpret_cast<const float4*>(arguments.scale);
  RowTile<T, kVectors> row(arguments.width);
  row.for_each([&](int i, int column, std::int64_t) {
    float values[kVectorSize];
    unpack_vector<T>(permutation != nullptr ? gather_vector(input, permutation + 2 * column)
                                            : reinterpret_cast<const uint4*>(input)[column],
                     values);
    if (scales != nullptr) scale_vector(values, scales + 2 * column);
    row.set(i, values);
  });
  row.store(arguments.output);
}

template <typename T, int kVectors>
void launch_transform(const ColumnTransformArguments& arguments, cudaStream_t stream) {
  using Row = RowTile<T, kVectors>;
  check_row_width("a column transform", arguments.width, Row::kMaxWidth);
  launch(column_transform_kernel<T, kVectors>, Row::shape(arguments.rows, arguments.width), stream,
         arguments);
}

}  // namespace

void launch_column_transform(const ColumnTransformArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    if (arguments.width <= RowTile<T, kFewVectors>::kMaxWidth) {
      launch_transform<T, kFewVectors>(arguments, stream);
    } else {
      launch_transform<T, kManyVectors>(arguments, stream);
    }
  });
}

}  // namespace trtstack::cuda
