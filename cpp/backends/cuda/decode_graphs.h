// CUDA graphs of the plan's kernels, for steps in which every sequence has one token, or whose
// attention is planned by rows.
#pragma once

#include <algorithm>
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
  // With `only_for`, it makes no graph but the one that serves that batch.
  void capture(int max_rows, cudaStream_t stream, const std::function<void(int)>& prepare,
               const std::function<void()>& enqueue, const Batch* only_for = nullptr) {
    graphs_.clear();
    adapted_.clear();
    if (only_for != nullptr && only_for->tokens.size() != only_for->slices.size()) return;
    const int largest = std::min(max_rows, kLargestBucket);
    for (int rows = 1;; rows = std::min(next_bucket(rows), largest)) {
      if (only_for == nullptr || (graphs_.empty() && rows >= std::ssize(only_for->tokens))) {
        prepare(rows);
        graphs_.emplace(rows, capture_one(stream, enqueue));
      }
      if (rows == largest) break;
    }
    check(cudaStreamSynchronize(stream), "uploading the graphs");
  }

  // Unset if no graph serves this batch.
  std::optional<int> bucket_for(const Batch& batch) const {
    if (batch.tokens.size() != batch.slices.size()) return std::nullopt;
    return bucket_for(static_cast<int>(batch.tokens.size()));
  }

  std::optional<int> bucket_for(int rows) const {
    const auto graph = graphs_.lower_bound(rows);
    return graph == graphs_.end() ? std::nullopt : std::optional(graph->first);
  }

  // A step with adapters has more kernels. A bucket's graph for those is made when it is first
  // needed, so that an engine that serves none pays nothing.
  bool has_adapted(int bucket) const { return adapted_.contains(bucket); }
  void capture_adapted(int bucket, cudaStream_t stream, const std::function<void()>& enqueue) {
    adapted_.emplace(bucket, capture_one(stream, enqueue));
    check(cudaStreamSynchronize(stream), "uploading a graph");
  }

  void launch(int bucket, bool has_adapters, cudaStream_t stream) const {
    const ExecutableGraph& graph = (has_adapters ? adapted_ : graphs_).at(bucket);
    check(cudaGraphLaunch(graph.get(), stream), "launching a graph");
  }

 private:
  // A larger step runs for much longer than its kernels take to launch.
  static constexpr int kLargestBucket = 512;

  static int next_bucket(int rows) {
    if (rows < 8) return 2 * rows;
    if (rows < 64) return rows + 8;
    return rows + (rows < 256 ? 32 : 64);
  }

  static ExecutableGraph capture_one(cudaStream_t stream, const std::function<void()>& enqueue) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "starting a capture");
    cudaGraph_t captured = nullptr;
    try {
      enqueue();
    } catch (...) {
      report(cudaStreamEndCapture(stream, &captured), "abandoning a capture");
      const Graph abandoned(captured);
      throw;
    }
    check(cudaStreamEndCapture(stream, &captured), "ending a capture");
    const Graph graph(captured);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get(), 0), "instantiating a graph");
    ExecutableGraph owned(executable);
    // Otherwise its first launch would, perhaps behind a collective: see kernel_loading.h.
    check(cudaGraphUpload(executable, stream), "uploading a graph");
    return owned;
  }

  std::map<int, ExecutableGraph> graphs_;
  std::map<int, ExecutableGraph> adapted_;
};

}  // namespace trtstack::cuda
