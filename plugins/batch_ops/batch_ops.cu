#include <climits>

#include "batch_ops/batch_ops.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/row_width.h"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void forward_tokens_kernel(std::int32_t* tokens, const ForwardedToken* forwarded,
                                      int count, const SampledToken* samples) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int i = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (i < count) tokens[forwarded[i].token] = samples[forwarded[i].sample].token;
}

__global__ void select_rows_kernel(uint4* output, const uint4* input, const std::int32_t* rows,
                                   std::int64_t row_vectors) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= row_vectors) return;
  output[blockIdx.x * row_vectors + column] = input[rows[blockIdx.x] * row_vectors + column];
}

}  // namespace

void launch_forward_tokens(std::int32_t* tokens, const ForwardedToken* forwarded, int count,
                           const SampledToken* samples, cudaStream_t stream) {
  launch(forward_tokens_kernel, {dim3(ceil_div(count, kThreads)), dim3(kThreads)}, stream, tokens,
         forwarded, count, samples);
}

void launch_select_rows(void* output, const void* input, const std::int32_t* rows, int count,
                        int width, cudaStream_t stream) {
  check_row_width("row selection", width, INT_MAX);
  const int row_vectors = width / kVectorSize;
  launch(select_rows_kernel, {dim3(count, ceil_div(row_vectors, kThreads)), dim3(kThreads)}, stream,
         static_cast<uint4*>(output), static_cast<const uint4*>(input), rows,
         std::int64_t{row_vectors});
}

}  // namespace trtstack::cuda
