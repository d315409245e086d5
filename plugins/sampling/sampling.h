// runtime/sampling_spec.h on the device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "runtime/sampling_spec.h"

namespace trtstack::cuda {

// All pointers are the device's. The launch depends on nothing that they point to, so it can be
// captured in a graph.
struct SamplingArguments {
  const float* logits = nullptr;  // [outputs, vocab_size]; fastest if rows are 16-byte aligned
  std::int64_t row_stride = 0;    // in floats
  int vocab_size = 0;

  // A spec whose `output` is negative is padding: nothing is written for it.
  const SampleSpec* specs = nullptr;  // [num_samples]
  int num_samples = 0;
  const TokenAdjustment* adjustments = nullptr;
  const std::uint32_t* masks = nullptr;
  // For count_input_token: a sample's input token is tokens[output_rows[spec.output]].
  const std::int32_t* tokens = nullptr;
  const std::int32_t* output_rows = nullptr;
  // [num_samples]: where in `alternatives` each sample's begin. Read for those that want any.
  const std::int32_t* first_alternatives = nullptr;

  SampledToken* results = nullptr;  // [num_samples]
  Alternative* alternatives = nullptr;
  void* workspace = nullptr;  // 16-byte aligned; its contents do not matter
};

std::size_t sampling_workspace_bytes(int num_samples, int vocab_size);

void sample(const SamplingArguments& arguments, cudaStream_t stream);

}  // namespace trtstack::cuda
