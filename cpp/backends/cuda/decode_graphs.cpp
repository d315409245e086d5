#include "backends/cuda/decode_graphs.h"

#include <algorithm>

namespace trtstack::cuda {
namespace {

// A larger step runs for much longer than its kernels take to launch.
constexpr int kLargestBucket = 512;

int next_bucket(int rows) {
  if (rows < 8) return 2 * rows;
  if (rows < 64) return rows + 8;
  return rows + (rows < 256 ? 32 : 64);
}

ExecutableGraph capture_one(cudaStream_t stream, const std::function<void()>& enqueue) {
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

}  // namespace

void DecodeGraphs::capture(int max_rows, cudaStream_t stream,
                           const std::function<void(int)>& prepare,
                           const std::function<void()>& enqueue) {
  graphs_.clear();
  const int largest = std::min(max_rows, kLargestBucket);
  for (int rows = 1;; rows = std::min(next_bucket(rows), largest)) {
    prepare(rows);
    graphs_.emplace(rows, capture_one(stream, enqueue));
    if (rows == largest) break;
  }
  check(cudaStreamSynchronize(stream), "uploading the graphs");
}

std::optional<int> DecodeGraphs::bucket_for(const Batch& batch) const {
  const auto graph = graphs_.lower_bound(static_cast<int>(batch.tokens.size()));
  if (batch.tokens.size() != batch.slices.size() || graph == graphs_.end()) return std::nullopt;
  return graph->first;
}

void DecodeGraphs::launch(int bucket, cudaStream_t stream) const {
  check(cudaGraphLaunch(graphs_.at(bucket).get(), stream), "launching a graph");
}

}  // namespace trtstack::cuda
