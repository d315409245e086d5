// The step being submitted, as kernels see it. Pointers are to device memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <vector>

#include "encoder/slices.h"
#include "paged_attention/paged_attention.h"
#include "recurrent/state_step.h"
#include "runtime/batch.h"
#include "runtime/engine/plan.h"

namespace trtstack::cuda {

struct Peers;

struct GroupStep {
  AttentionStep attention;
  std::int32_t* work_list = nullptr;
  // Where each token's table starts in the block tables, and padding's. A latent group has these in
  // place of the above, and a step with links beside them.
  const std::int32_t* token_tables = nullptr;
  std::int32_t null_table = 0;
  const std::int32_t* block_copies = nullptr;  // [num_block_copies, 2]
  int num_block_copies = 0;
};

struct DeviceStep {
  cudaStream_t stream = nullptr;
  const Peers* peers = nullptr;  // on the host; null unless the ranks reach each other's memory

  // What the plan's kernels read. In a padded step it depends on the number of rows alone.
  bool padded = false;  // to a decode graph's bucket
  int num_tokens = 0;
  int num_outputs = 0;
  int longest_context = 0;                    // above every position
  const std::int32_t* real_counts = nullptr;  // [2]: the tokens and the outputs, without padding
  std::int32_t* tokens = nullptr;
  std::int32_t* positions = nullptr;
  // With LongRoPE: each token's row in the short table of all tokens followed by the long one.
  const std::int32_t* rope_rows = nullptr;
  std::int32_t* rope_positions = nullptr;  // [tokens, 3], for a RoPE with axes
  const float* image_features = nullptr;
  const std::int32_t* image_places = nullptr;  // where each token's lie in those, or -1 for text
  const std::int32_t* output_rows = nullptr;
  const std::int32_t* block_tables = nullptr;  // the work lists hold indices into it
  std::size_t block_table_words = 0;           // those indices are below this
  std::vector<GroupStep> groups;
  // Of each token and of each output. Null in a step with no adapters, which has graphs of its own.
  const AdapterPlace* token_adapters = nullptr;
  const AdapterPlace* output_adapters = nullptr;
  StateStep states;  // of a plan with recurrent state
  Slices slices;     // of a plan with no KV groups

  // What is read before and after them.
  const ForwardedToken* forwarded_tokens = nullptr;
  const SliceLink* links = nullptr;
  SampleSpec* samples = nullptr;
  const SampleSpec* guess_samples = nullptr;
  const std::int32_t* first_alternatives = nullptr;  // [samples]
  int num_alternatives = 0;
  const TokenAdjustment* adjustments = nullptr;
  const std::uint32_t* masks = nullptr;

  bool has_adapters() const { return token_adapters != nullptr; }
  int count(Rows rows) const { return rows == Rows::kTokens ? num_tokens : num_outputs; }
};

}  // namespace trtstack::cuda
