// The all-reduce of a model's kernels. A TensorRT plugin is handed nothing of ours when it runs, so
// the rank is known by the thread that enqueues.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "common/half_type.h"
#include "runtime/ranks/collective.h"

namespace trtstack::cuda {

// While it lives, launch_all_reduce on this thread acts for `collective`'s rank. Null: for none.
class ActingRank {
 public:
  explicit ActingRank(Collective* collective);
  ActingRank(const ActingRank&) = delete;
  ActingRank& operator=(const ActingRank&) = delete;
  ~ActingRank();
};

// Collective::all_reduce of `count` values, a multiple of 8, at 16-byte aligned addresses. It needs
// no workspace, and can be captured in a graph. Throws std::runtime_error without an ActingRank.
void launch_all_reduce(HalfType type, const void* input, void* output, std::size_t count,
                       cudaStream_t stream);

}  // namespace trtstack::cuda
