#include "collective/combine.h"
#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "common/ptx.cuh"

namespace trtstack::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLogitsPerThread = 8;

template <typename T>
__global__ void sum_ranks_kernel(const uint4* parts, int num_ranks, std::int64_t vectors,
                                 uint4* output) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= vectors) return;
  float sums[kVectorSize];
  unpack_vector<T>(parts[i], sums);
#pragma unroll 4
  for (int rank = 1; rank < num_ranks; ++rank) {
    float terms[kVectorSize];
    unpack_vector<T>(parts[rank * vectors + i], terms);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) sums[j] += terms[j];
  }
  output[i] = pack_vector<T>(sums);
}

// Block (c, row, rank) copies one stretch of columns. A range may start at any token.
__global__ void join_logits_kernel(JoinLogitsArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t row = blockIdx.y;
  const std::int64_t rank = blockIdx.z;
  const LogitRange range = arguments.ranges[rank];
  const float* from =
      arguments.parts + rank * arguments.rows * arguments.widest + row * range.width;
  float* to = arguments.output + row * arguments.output_width + range.first;
  const int first = static_cast<int>(blockIdx.x * kThreads * kLogitsPerThread + threadIdx.x);
  float logits[kLogitsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) {
    if (first + i * kThreads < range.count) logits[i] = from[first + i * kThreads];
  }
#pragma unroll
  for (int i = 0; i < kLogitsPerThread; ++i) {
    if (first + i * kThreads < range.count) to[first + i * kThreads] = logits[i];
  }
}

}  // namespace

void launch_sum_ranks(HalfType type, const void* parts, int num_ranks, std::size_t count,
                      void* output, cudaStream_t stream) {
  const auto vectors = static_cast<std::int64_t>(count / kVectorSize);
  dispatch(type, [&]<typename T>() {
    launch(sum_ranks_kernel<T>, {dim3(ceil_div(vectors, kThreads)), dim3(kThreads)}, stream,
           static_cast<const uint4*>(parts), num_ranks, vectors, static_cast<uint4*>(output));
  });
}

void launch_join_logits(const JoinLogitsArguments& arguments, cudaStream_t stream) {
  const dim3 grid(ceil_div(arguments.widest, kThreads * kLogitsPerThread), arguments.rows,
                  arguments.num_ranks);
  launch(join_logits_kernel, {grid, dim3(kThreads)}, stream, arguments);
}

}  // namespace trtstack::cuda
