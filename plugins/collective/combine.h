// Combines the parts that have arrived from each rank.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/half_type.h"

namespace trtstack::cuda {

// output[i] = the float32 sum of parts[rank, i], in rank order. `count` is a multiple of 8.
void launch_sum_ranks(HalfType type, const void* parts, int num_ranks, std::size_t count,
                      void* output, cudaStream_t stream);

// The tokens whose logits a rank has, in rows of `width`.
struct LogitRange {
  std::int32_t first = 0;
  std::int32_t count = 0;
  std::int32_t width = 0;
};

struct JoinLogitsArguments {
  const float* parts = nullptr;        // [num_ranks, rows * widest]: a rank's rows, then unused
  const LogitRange* ranges = nullptr;  // [num_ranks], on the device
  int num_ranks = 0;
  int rows = 0;
  int widest = 0;
  float* output = nullptr;  // [rows, output_width]
  int output_width = 0;
};

void launch_join_logits(const JoinLogitsArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
