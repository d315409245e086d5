#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "encoder/pool.h"

namespace trtstack::cuda {
namespace {

constexpr int kColumns = 128;

__device__ int end_of_slice(const Slices& slices, int row) {
  int end = slices.count;
  for (int first = 0; end - first > 1;) {
    const int middle = (first + end) / 2;
    (slices.starts[middle] <= row ? first : end) = middle;
  }
  return slices.starts[end];
}

// Block (output row, columns). A thread takes its column's rows in order.
template <typename T>
__global__ void __launch_bounds__(kColumns) pool_kernel(const Pool pool) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int column = static_cast<int>(blockIdx.y * kColumns + threadIdx.x);
  if (column >= pool.width) return;
  const int first = pool.first_rows ? pool.first_rows[blockIdx.x] : static_cast<int>(blockIdx.x);
  const int end = pool.first_rows ? end_of_slice(pool.slices, first) : first + 1;
  const T* input = static_cast<const T*>(pool.input) + column;
  auto result = static_cast<float>(input[std::int64_t{first} * pool.input_width]);
#pragma unroll 8
  for (std::int64_t row = first + 1; row < end; ++row) {
    const auto x = static_cast<float>(input[row * pool.input_width]);
    result = !pool.takes_maximum ? result + x : x > result || x != x ? x : result;
  }
  pool.output[std::int64_t{blockIdx.x} * pool.width + column] =
      pool.takes_maximum ? result : result / static_cast<float>(end - first);
}

}  // namespace

void launch_pool(const Pool& pool, cudaStream_t stream) {
  const LaunchShape shape{dim3(pool.rows, ceil_div(pool.width, kColumns)), dim3(kColumns)};
  dispatch(pool.type, [&]<typename T>() {
    launch(pool.float32_input ? pool_kernel<float> : pool_kernel<T>, shape, stream, pool);
  });
}

}  // namespace trtstack::cuda
