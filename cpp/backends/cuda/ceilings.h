#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/memory.h"

namespace trtstack::cuda {

// Measures the current card with the kernels of plugins/ceiling_probes. The stream is idle.
Ceilings probe_ceilings(Allocator& allocator, cudaStream_t stream);

}  // namespace trtstack::cuda
