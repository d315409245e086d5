// Attention for the queries of some consecutive tokens of one sequence, in the heads that share one
// KV head.
//
// A query takes softmax over each span of absolute positions alone, adding values in order of
// position, and then merges the spans in order. None of that depends on its tile or on who computes
// a span, so prefill and decode give the same bits. A slot that it does not see never enters a sum.
#pragma once

#include <array>

#include "backends/cpu/attention_layer.h"

namespace trtstack::cpu {

class TileAttention {
 public:
  // It uses the scratch space of `worker`.
  TileAttention(const AttentionLayer& layer, Range tokens, int kv_head, int worker);

  // The indices of the spans that any of the tokens sees.
  Range spans() const;

  // Does all the work.
  void run();

  // Or threads share it. `parts` has AttentionLayer::sums_size() floats for each of spans().
  void compute_part(int span, float* part);
  void merge_parts(float* parts);

 private:
  // Unnormalized attention over some positions.
  struct SoftmaxSums {
    float* values;  // [query, stride_]: weighted by exp(score - maximum)
    float* maxima;  // [query]
    float* totals;  // [query]: of the weights; 0 if the query sees none of the positions
  };

  using SpanScales = std::array<float, kSpan>;

  SoftmaxSums sums_at(float* memory) const;
  int window_start(int token) const;
  int seen_end(int token) const;
  Range seen_by(int token) const;
  int head_of(int query) const { return kv_head_ * group_size_ + query % group_size_; }
  WordPanel word_panel_at(int position) const;
  int block_end(int position) const { return round_up(position + 1, block_size_); }
  const std::byte* keys_at(int position) const;
  const std::byte* values_at(int position) const;

  void load_queries();
  void prefetch_neighbours() const;
  void compute_span(int span, const SoftmaxSums& sums);
  void compute_span_in_words(const SoftmaxSums& sums);
  void score(Range positions);
  void load_scales(Range positions);
  void apply_scales(const SpanScales& scales, int query, Range positions) const;
  void weigh(int query, const SoftmaxSums& sums);
  void add_values(Range tokens, Range positions, float* sums);
  void merge(const SoftmaxSums& part);
  void store_outputs() const;

  const AttentionLayer& layer_;
  const KernelSet& kernels_;
  const int first_token_;
  const int num_tokens_;
  const int first_position_;
  const int kv_head_;
  const int group_size_;
  const int num_queries_;  // token by token, each with its group of heads
  const int head_size_;
  const int stride_;
  const int block_size_;
  const BlockId* const blocks_;
  float* const scores_;   // [query, kSpan]
  float* const queries_;  // [query, stride_]; for an int16 cache, words with no gaps
  float* const query_scales_;
  const SoftmaxSums merged_;
  const SoftmaxSums part_;
  int span_start_ = 0;
  // An int8 cache's, for each position of the span.
  SpanScales key_scales_;
  SpanScales value_scales_;
};

}  // namespace trtstack::cpu
