// CUDA graphs of the plan's kernels, for steps in which every sequence has one token.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "backends/cuda/handles.h"
#include "runtime/batch.h"

namespace trtstack::cuda {

// There is a graph for each of a few row counts, the buckets; a step is padded to the next one.
class DecodeGraphs {
 public:
  // Replaces the graphs. For each, prepare(rows) sets up a padded step before the capture
  // starts, and enqueue() puts its kernels on the stream. They are on the card when this returns.
  void capture(int max_rows, cudaStream_t stream, const std::function<void(int)>& prepare,
               const std::function<void()>& enqueue);

  // Unset if no graph serves this batch.
  std::optional<int> bucket_for(const Batch& batch) const;
  void launch(int bucket, cudaStream_t stream) const;

 private:
  std::map<int, ExecutableGraph> graphs_;
};

}  // namespace trtstack::cuda
