// Moving a step's tokens and rows about on the device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "runtime/batch.h"

namespace trtstack::cuda {

// tokens[f.token] = samples[f.sample].token, for each f of `forwarded`.
void launch_forward_tokens(std::int32_t* tokens, const ForwardedToken* forwarded, int count,
                           const SampledToken* samples, cudaStream_t stream);

// output[i] = input[rows[i]], for dense 16-bit matrices whose width is a multiple of 8.
void launch_select_rows(void* output, const void* input, const std::int32_t* rows, int count,
                        int width, cudaStream_t stream);

}  // namespace trtstack::cuda
