#include <climits>
#include <cstdint>
#include <stdexcept>

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/row_width.h"
#include "elementwise/columns.h"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 128;

// A thread writes one vector of row blockIdx.x.
__global__ void __launch_bounds__(kThreads) columns_kernel(const ColumnsArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t row = blockIdx.x;
  const int column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * kVectorSize;
  if (column >= arguments.width) return;
  uint4 vector{};
#pragma unroll
  for (const ColumnsArguments::Piece& piece : arguments.pieces) {
    if (column < piece.place || column >= piece.place + piece.width) continue;
    const std::int64_t source = row * piece.stride + piece.first + column - piece.place;
    vector = static_cast<const uint4*>(piece.input)[source / kVectorSize];
  }
  static_cast<uint4*>(arguments.output)[(row * arguments.width + column) / kVectorSize] = vector;
}

}  // namespace

void launch_columns(const ColumnsArguments& arguments, cudaStream_t stream) {
  check_row_width("placing columns", arguments.width, INT_MAX);
  for (const ColumnsArguments::Piece& piece : arguments.pieces) {
    for (const int size : {piece.stride, piece.first, piece.width, piece.place}) {
      if (size % kVectorSize != 0) throw std::invalid_argument("columns move 8 at a time");
    }
  }
  if (arguments.rows == 0) return;
  const dim3 grid(arguments.rows, ceil_div(arguments.width, kThreads * kVectorSize));
  launch(columns_kernel, {grid, dim3(kThreads)}, stream, arguments);
}

}  // namespace trtstack::cuda
