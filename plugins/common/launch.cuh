// The one way to start a kernel.
//
// From sm_90 on, a kernel may start before its predecessors in the stream have finished. So every
// block calls wait_for_previous_kernel() before it writes global memory, before it reads anything
// but constant weights, and in every case before it exits. Pointers to what other kernels write
// are never __restrict__ or read with __ldg: the compiler may move such loads above the wait.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <utility>

#include "common/check.h"

namespace trtstack::cuda {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream,
            Arguments&&... arguments) {
  const void* function = reinterpret_cast<const void*>(kernel);
  cudaFuncAttributes compiled{};
  check(cudaFuncGetAttributes(&compiled, function), "loading a kernel");
  const int shared_bytes = static_cast<int>(shape.shared_bytes);
  if (shared_bytes > compiled.maxDynamicSharedSizeBytes) {
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "raising a kernel's shared-memory limit");
  }

  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = &overlap;
  // The code's architecture decides, not the card's: older code has no wait in it.
  config.numAttrs = compiled.ptxVersion >= 90 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...),
        "launching a kernel");
}

}  // namespace trtstack::cuda
