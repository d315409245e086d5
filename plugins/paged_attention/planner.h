// Divides a step into the items of a work list. Results never depend on how.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "paged_attention/config.h"
#include "paged_attention/work_list.h"

namespace trtstack::cuda::attention {

// Consecutive rows of one slice. A step's are in order, as its slices then are.
struct RowRun {
  std::int32_t first = 0;
  std::int32_t count = 0;
};

class Planner {
 public:
  // The block counts are those that the card runs at once. `config` names its multiprocessors.
  Planner(const AttentionConfig& config, int decode_blocks, int prefill_blocks, int lookahead = 0);

  AttentionStep plan(std::span<const AttentionSlice> slices, std::span<std::int32_t> work_list,
                     std::span<const RowRun> images = {});
  // These two are in row_planner.cu.
  AttentionStep step_of_rows(int count) const;
  void plan_rows(const DeviceRows& rows, cudaStream_t stream) const;

  std::size_t max_words() const;
  std::size_t workspace_bytes() const;
  int packs_per_group() const { return packs_per_group_; }
  int num_packs() const { return config_.num_kv_heads * packs_per_group_; }
  int pack_heads() const { return pack_heads_; }
  int decode_grid(int num_decodes) const;
  int prefill_grid(int num_items) const;
  // In words, of the header for layers that share KV. A graph fixes it, so it follows from this.
  int sharing_offset(int num_decodes) const;

 private:
  int window_begin(int position) const;
  AttentionSlice within_chunk(AttentionSlice slice) const;
  int max_prefill_items() const;
  void check(std::span<const AttentionSlice> slices) const;
  int context_of(const AttentionSlice& slice) const;
  void divide(std::span<const AttentionSlice> slices, std::span<const RowRun> images);
  void divide_at_images(AttentionSlice slice, std::span<const RowRun>& images);
  void add_items(const AttentionSlice& slice, std::vector<PrefillItem>& items) const;
  void find_long_items(AttentionStep& step) const;
  int plan_decodes();
  int first_part_end(const AttentionSlice& decode, std::int64_t longest_item) const;
  int slots_needed(std::int64_t longest_item) const;

  AttentionConfig config_;
  int decode_blocks_;
  int prefill_blocks_;
  int lookahead_;
  int packs_per_group_;
  int pack_heads_;
  int prefill_item_tokens_;
  int max_parts_;  // of one context
  int max_decodes_;
  int max_slots_;
  // One token each. `num_tokens` counts it and the later ones that it sees.
  std::vector<AttentionSlice> decodes_;
  std::vector<DecodeItem> decode_items_;
  std::vector<PrefillItem> prefill_items_;
  std::vector<PrefillItem> append_items_;
};

}  // namespace trtstack::cuda::attention
