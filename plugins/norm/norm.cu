#include "common/row_tile.cuh"
#include "common/row_width.h"
#include "norm/norm.h"

namespace trtstack::cuda {
namespace {

constexpr int kVectors = 2;

template <typename T>
__device__ __forceinline__ void load_sum(const NormArguments& arguments,
                                         RowTile<T, kVectors>& row) {
  uint4 residuals[kVectors] = {};
  row.for_each([&](int i, int, std::int64_t index) {
    row.vectors[i] = static_cast<const uint4*>(arguments.input)[index];
    if (arguments.residual) residuals[i] = static_cast<const uint4*>(arguments.residual)[index];
  });
  row.for_each([&](int i, int, std::int64_t index) {
    float values[kVectorSize];
    float residual[kVectorSize];
    row.get(i, values);
    unpack_vector<T>(residuals[i], residual);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) values[j] += residual[j];
    row.set(i, values);
    if (arguments.sum) static_cast<uint4*>(arguments.sum)[index] = row.vectors[i];
  });
}

template <typename T>
__global__ void __launch_bounds__(kMaxRowThreads) norm_kernel(const NormArguments arguments) {
  allow_next_kernel();
  RowTile<T, kVectors> row(arguments.width);
  float scales[kVectors][kVectorSize] = {};
  row.for_each(
      [&](int i, int column, std::int64_t) { load_floats(arguments.scale, column, scales[i]); });
  wait_for_previous_kernel();

  load_sum(arguments, row);
  const auto width = static_cast<float>(arguments.width);
  const float mean =
      arguments.subtract_mean ? row.reduce(Sum{}, [](float x) { return x; }) / width : 0.0F;
  const float squares = row.reduce(Sum{}, [mean](float x) { return (x - mean) * (x - mean); });
  const float inverse_deviation = rsqrtf(squares / width + arguments.epsilon);

  row.for_each([&](int i, int column, std::int64_t) {
    float values[kVectorSize];
    float bias[kVectorSize] = {};
    row.get(i, values);
    if (arguments.bias) load_floats(arguments.bias, column, bias);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) {
      values[j] = fmaf((values[j] - mean) * inverse_deviation, scales[i][j], bias[j]);
    }
    row.set(i, values);
  });
  row.store(arguments.output);
}

}  // namespace

void launch_norm(const NormArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    using Row = RowTile<T, kVectors>;
    check_row_width("a norm", arguments.width, Row::kMaxWidth);
    launch(norm_kernel<T>, Row::shape(arguments.rows, arguments.width), stream, arguments);
  });
}

}  // namespace trtstack::cuda
