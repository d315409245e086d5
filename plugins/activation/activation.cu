#include "activation/activation.h"
#include "activation/functions.cuh"
#include "common/row_tile.cuh"
#include "common/row_width.h"

namespace trtstack::cuda {
namespace {

// Vectors for each thread. Fewer give more threads, so the larger serves only rows that need it.
constexpr int kFewVectors = 2;
constexpr int kManyVectors = 7;  // 8 spill on sm_100

template <typename T, int kVectors>
__global__ void __launch_bounds__(kMaxRowThreads)
    activation_kernel(const ActivationArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const auto* input = static_cast<const uint4*>(arguments.input);
  RowTile<T, kVectors> row(arguments.width);
  row.for_each([&](int i, int, std::int64_t index) {
    float values[kVectorSize];
    float ups[kVectorSize] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (arguments.gated) {
      load_gated<T>(input + 2 * index, values, ups);
    } else {
      unpack_vector<T>(input[index], values);
    }
    activate(arguments.function, values);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) values[j] *= ups[j];
    row.set(i, values);
  });
  row.store(arguments.output);
}

template <typename T, int kVectors>
void launch_with(const ActivationArguments& arguments, cudaStream_t stream) {
  using Row = RowTile<T, kVectors>;
  check_row_width("an activation", arguments.width, Row::kMaxWidth);
  launch(activation_kernel<T, kVectors>, Row::shape(arguments.rows, arguments.width), stream,
         arguments);
}

}  // namespace

void launch_activation(const ActivationArguments& arguments, cudaStream_t stream) {
  dispatch(arguments.type, [&]<typename T>() {
    if (arguments.width <= RowTile<T, kFewVectors>::kMaxWidth) {
      launch_with<T, kFewVectors>(arguments, stream);
    } else {
      launch_with<T, kManyVectors>(arguments, stream);
    }
  });
}

}  // namespace trtstack::cuda
