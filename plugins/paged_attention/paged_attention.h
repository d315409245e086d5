// Causal attention over a paged KV cache, for a packed mix of prefill and decode.
//
// Each step: plan() on the host, upload, launch_rope_table(), then launch() for each layer.
// A token's output bits do not depend on its chunk, its neighbours or where its blocks lie.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "paged_attention/config.h"
#include "paged_attention/kernels.h"
#include "paged_attention/planner.h"

namespace trtstack::cuda {

// Owns no device memory. Nothing but the constructor allocates, and nothing waits.
class PagedAttention {
 public:
  // For the current device. Throws std::invalid_argument for a shape that the kernels lack.
  // With a `lookahead`, the tokens of an image, which has at most so many, see all of it.
  explicit PagedAttention(const AttentionConfig& config, int lookahead = 0);

  // Of one block of one layer. A pool is [layers][blocks][block_bytes], with no initial value.
  std::size_t block_bytes() const;
  std::size_t workspace_bytes() const;
  std::size_t max_work_list_words() const;

  // Divides a step among thread blocks. `work_list` has room for max_work_list_words().
  AttentionStep plan(std::span<const AttentionSlice> slices, std::span<std::int32_t> work_list,
                     std::span<const attention::RowRun> images = {});

  // In place of plan() and the upload. The step follows from the number of rows alone, so a graph
  // serves any slices that have as many.
  AttentionStep step_of_rows(int count) const { return planner_.step_of_rows(count); }
  void plan_rows(const DeviceRows& rows, cudaStream_t stream) const {
    planner_.plan_rows(rows, stream);
  }

  // Rotates Q and K, appends K and V to the cache, and attends.
  void launch(const AttentionStep& step, const AttentionArguments& arguments,
              cudaStream_t stream) const;

 private:
  void launch_prefill(const AttentionStep& step, attention::Softmax softmax,
                      const attention::KernelArguments& arguments, cudaStream_t stream) const;

  AttentionConfig config_;
  bool has_wgmma_prefill_;
  attention::Planner planner_;
};

// table[token] = {cos(angles), sin(angles)} * magnitude, float32 [tokens, 2 * pairs], where
// angles = positions[token] * inverse_frequencies. Layers that rotate alike share one table.
void launch_rope_table(float* table, const std::int32_t* positions, int num_tokens,
                       const float* inverse_frequencies, int pairs, float magnitude,
                       cudaStream_t stream);

// Copies blocks within every layer of a pool. `pairs` is int32 [count, 2] on the device: source,
// then destination. No destination is also a source.
void launch_block_copies(void* pool, int num_layers, std::int64_t num_blocks,
                         std::size_t block_bytes, const std::int32_t* pairs, int count,
                         cudaStream_t stream);

}  // namespace trtstack::cuda
