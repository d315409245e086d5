#include "backends/cpu/tile_attention.h"

#include <algorithm>
#include <cmath>

namespace trtstack::cpu {

TileAttention::TileAttention(const AttentionLayer& layer, Range tokens, int kv_head, int worker)
    : layer_(layer),
      kernels_(layer.context.kernels),
      first_token_(tokens.begin),
      num_tokens_(tokens.end - tokens.begin),
      first_position_(layer.context.step.positions[tokens.begin]),
      kv_head_(kv_head),
      group_size_(layer.group_size()),
      num_queries_(num_tokens_ * group_size_),
      head_size_(layer.group.head_size),
      stride_(layer.padded_head_size()),
      block_size_(layer.context.limits.tokens_per_block),
      blocks_(layer.block_table(tokens.begin)),
      scores_(layer.scratch(worker)),
      queries_(scores_ + num_queries_ * kSpan),
      query_scales_(queries_ + num_queries_ * stride_),
      merged_(sums_at(queries_ + layer.queries_size())),
      part_(sums_at(merged_.values + layer.sums_size())) {}

Range TileAttention::spans() const {
  return {window_start(0) / kSpan, ceil_div(seen_end(num_tokens_ - 1), kSpan)};
}

void TileAttention::run() {
  load_queries();
  prefetch_neighbours();
  compute_span(spans().begin, merged_);
  for (int span = spans().begin + 1; span < spans().end; ++span) {
    compute_span(span, part_);
    merge(part_);
  }
  store_outputs();
}

void TileAttention::compute_part(int span, float* part) {
  load_queries();
  compute_span(span, sums_at(part));
}

void TileAttention::merge_parts(float* parts) {
  std::fill_n(merged_.totals, num_queries_, 0.0F);
  for (int span = spans().begin; span < spans().end; ++span, parts += layer_.sums_size()) {
    merge(sums_at(parts));
  }
  store_outputs();
}

TileAttention::SoftmaxSums TileAttention::sums_at(float* memory) const {
  float* maxima = memory + num_queries_ * stride_;
  return {memory, maxima, maxima + num_queries_};
}

int TileAttention::window_start(int token) const {
  const auto window = layer_.group.window;
  if (!window) return 0;
  const int position = first_position_ + token;
  return layer_.group.chunked ? position - position % *window : std::max(0, position + 1 - *window);
}

int TileAttention::seen_end(int token) const {
  if (layer_.in_head == DraftAttention::kWithinBlock) {
    const SequenceSlice& slice = *layer_.context.step.slices[first_token_];
    return slice.start_position + slice.num_tokens;
  }
  const ImageRun* run =
      layer_.group.lookahead > 0 ? layer_.context.step.images[first_token_ + token] : nullptr;
  return first_position_ +
         (run != nullptr ? run->first_token + run->num_tokens - first_token_ : token + 1);
}

// The positions of the current span that a token sees. It may be empty, or even reversed.
Range TileAttention::seen_by(int token) const {
  return {std::max(span_start_, window_start(token)),
          std::min(span_start_ + kSpan, seen_end(token))};
}

const std::byte* TileAttention::keys_at(int position) const {
  return layer_.layout.keys(layer_.pool(), blocks_[position / block_size_], kv_head_,
                            position % block_size_);
}

const std::byte* TileAttention::values_at(int position) const {
  return layer_.layout.values(layer_.pool(), blocks_[position / block_size_], kv_head_,
                              position % block_size_);
}

WordPanel TileAttention::word_panel_at(int position) const {
  return layer_.layout.word_panel(layer_.pool(), blocks_[position / block_size_], kv_head_,
                                  position % block_size_);
}

void TileAttention::load_queries() {
  const float scale = layer_.op.scale * layer_.op.k_scale;
  if (layer_.layout.has_words()) {
    float* rotated = part_.values;
    auto* words = reinterpret_cast<std::int16_t*>(queries_);
    for (int query = 0; query < num_queries_; ++query, words += head_size_) {
      layer_.copy_rotated(first_token_ + query / group_size_, head_of(query), rotated);
      query_scales_[query] = kernels_.words->round(rotated, head_size_, kKeyLength, words) * scale;
    }
    return;
  }
  for (int query = 0; query < num_queries_; ++query) {
    float* row = queries_ + query * stride_;
    layer_.copy_rotated(first_token_ + query / group_size_, head_of(query), row);
    for (int i = 0; i < head_size_; ++i) row[i] *= scale;
  }
}

// A tile's rows lie far apart, which the processor does not foresee: this asks for its outputs, and
// for the queries of the tile that follows.
void TileAttention::prefetch_neighbours() const {
  const int first = head_of(0) * head_size_;
  const int num_rows = layer_.context.step.num_rows(layer_.op.qkv);
  for (int token = first_token_; token < first_token_ + num_tokens_; ++token) {
    const float* output = layer_.context.row_of(layer_.op.output, token) + first;
    const float* next = layer_.head_of(std::min(token + num_tokens_, num_rows - 1), head_of(0));
    for (int i = 0; i < group_size_ * head_size_; i += kPanelRows) {
      __builtin_prefetch(output + i);
      __builtin_prefetch(next + i);
    }
  }
}

void TileAttention::compute_span(int span, const SoftmaxSums& sums) {
  span_start_ = span * kSpan;
  if (layer_.layout.has_words()) return compute_span_in_words(sums);
  const Range first = seen_by(0);
  const Range last = seen_by(num_tokens_ - 1);
  score({first.begin, last.end});
  if (layer_.layout.has_scales()) load_scales({first.begin, last.end});
  for (int query = 0; query < num_queries_; ++query) weigh(query, sums);

  // The positions that every token sees are added together, and the ragged edges token by token.
  const Range shared{last.begin, std::max(last.begin, first.end)};
  std::fill_n(sums.values, num_queries_ * stride_, 0.0F);
  for (int t = 0; t < num_tokens_; ++t) {
    add_values({t, t + 1}, {seen_by(t).begin, std::min(seen_by(t).end, shared.begin)}, sums.values);
  }
  add_values({0, num_tokens_}, shared, sums.values);
  for (int t = 0; t < num_tokens_; ++t)
    add_values({t, t + 1}, {shared.end, seen_by(t).end}, sums.values);
}

void TileAttention::compute_span_in_words(const SoftmaxSums& sums) {
  constexpr int kPanels = kSpan / kPanelRows;
  float* steps = query_scales_ + num_queries_;
  auto* seen = reinterpret_cast<Range*>(steps + num_queries_);
  for (int token = 0; token < num_tokens_; ++token) {
    const auto [begin, end] = seen_by(token);
    const Range within = begin < end ? Range{begin - span_start_, end - span_start_} : Range{};
    std::fill_n(seen + token * group_size_, group_size_, within);
  }
  const Range used{(seen_by(0).begin - span_start_) / kPanelRows,
                   ceil_div(seen_by(num_tokens_ - 1).end - span_start_, kPanelRows)};
  std::array<WordPanel, kPanels> panels;
  std::array<const std::int32_t*, kPanels> next_keys;
  for (int panel = used.begin; panel < used.end; ++panel) {
    const int at = span_start_ + panel * kPanelRows;
    panels[panel] = word_panel_at(at);
    __builtin_prefetch(panels[panel].scales);
    const bool goes_on = at + kSpan < first_position_ + num_tokens_;
    next_keys[panel] = goes_on ? word_panel_at(at + kSpan).keys : panels[panel].keys;
  }
  kernels_.words->attend({
      .head_size = head_size_,
      .num_queries = num_queries_,
      .queries = reinterpret_cast<const std::int32_t*>(queries_),
      .query_scales = query_scales_,
      .seen = seen,
      .used = used,
      .panels = panels.data(),
      .next_keys = next_keys.data(),
      .scores = scores_,
      .steps = steps,
      .values = sums.values,
      .maxima = sums.maxima,
      .totals = sums.totals,
  });
}

// Scores whole panels, so those outside `positions` may be anything.
void TileAttention::score(Range positions) {
  for (int at = positions.begin - positions.begin % kPanelRows; at < positions.end;) {
    const int end = std::min(block_end(at), positions.end);
    const std::byte* keys = keys_at(at);
    const std::byte* next = end < positions.end ? keys_at(end) : values_at(positions.begin);
    kernels_.multiply_floats({
        .element = layer_.group.dtype,
        .panels = keys,
        .panel_stride = kPanelRows * head_size_,
        .column_stride = kPanelRows,
        .num_panels = ceil_div(end - at, kPanelRows),
        .num_columns = head_size_,
        .x = queries_,
        .x_stride = stride_,
        .num_rows = num_queries_,
        .y = scores_ + (at - span_start_),
        .y_stride = kSpan,
        .accumulate = false,
        .prefetch_distance = next - keys,
    });
    at = end;
  }
}

void TileAttention::load_scales(Range positions) {
  for (int at = positions.begin; at < positions.end;) {
    const KvScales* scales =
        layer_.layout.scales(layer_.pool(), blocks_[at / block_size_], kv_head_, at % block_size_);
    for (const int end = std::min(block_end(at), positions.end); at < end; ++at, ++scales) {
      key_scales_[at - span_start_] = static_cast<float>(scales->key);
      value_scales_[at - span_start_] = static_cast<float>(scales->value);
    }
  }
}

void TileAttention::apply_scales(const SpanScales& scales, int query, Range positions) const {
  if (!layer_.layout.has_scales()) return;
  float* scores = scores_ + query * kSpan;
  const int end = positions.end - span_start_;
  for (int i = positions.begin - span_start_; i < end; ++i) scores[i] *= scales[i];
}

// Turns a query's scores into weights.
void TileAttention::weigh(int query, const SoftmaxSums& sums) {
  const auto [begin, end] = seen_by(query / group_size_);
  sums.totals[query] = 0;
  if (begin >= end) return;
  apply_scales(key_scales_, query, {begin, end});
  float* scores = scores_ + query * kSpan + (begin - span_start_);
  if (layer_.op.soft_cap) kernels_.soft_cap(scores, end - begin, *layer_.op.soft_cap);
  sums.maxima[query] = kernels_.maximum(scores, end - begin);
  sums.totals[query] = kernels_.exponentiate(scores, end - begin, sums.maxima[query], scores);
  apply_scales(value_scales_, query, {begin, end});
}

void TileAttention::add_values(Range tokens, Range positions, float* sums) {
  const int first_query = tokens.begin * group_size_;
  for (int at = positions.begin; at < positions.end;) {
    const int end = std::min(block_end(at), positions.end);
    const std::byte* values = values_at(at);
    const std::byte* next = values;
    if (end < positions.end) {
      next = values_at(end);
    } else if (end == span_start_ + kSpan && end < first_position_ + num_tokens_) {
      next = keys_at(end);
    }
    kernels_.multiply_floats({
        .element = layer_.group.dtype,
        .panels = values,
        .panel_stride = kPanelRows,
        .column_stride = head_size_,
        .num_panels = stride_ / kPanelRows,
        .num_columns = end - at,
        .x = scores_ + first_query * kSpan + (at - span_start_),
        .x_stride = kSpan,
        .num_rows = (tokens.end - tokens.begin) * group_size_,
        .y = sums + first_query * stride_,
        .y_stride = stride_,
        .accumulate = true,
        .prefetch_distance = next - values,
    });
    at = end;
  }
}

void TileAttention::merge(const SoftmaxSums& part) {
  for (int query = 0; query < num_queries_; ++query) {
    if (part.totals[query] == 0) continue;
    const float* added = part.values + query * stride_;
    float* values = merged_.values + query * stride_;
    float& maximum = merged_.maxima[query];
    float& total = merged_.totals[query];
    if (total == 0) {
      std::copy_n(added, stride_, values);
      maximum = part.maxima[query];
      total = part.totals[query];
      continue;
    }
    // The side with the lower maximum shrinks.
    const bool rises = part.maxima[query] > maximum;
    const float shrink = std::exp(-std::abs(part.maxima[query] - maximum));
    const float old_weight = rises ? shrink : 1;
    const float new_weight = rises ? 1 : shrink;
    kernels_.words->blend(values, old_weight, added, new_weight, stride_);
    total = total * old_weight + part.totals[query] * new_weight;
    if (rises) maximum = part.maxima[query];
  }
}

void TileAttention::store_outputs() const {
  for (int query = 0; query < num_queries_; ++query) {
    float* output = layer_.context.row_of(layer_.op.output, first_token_ + query / group_size_) +
                    head_of(query) * head_size_;
    const float* sums = merged_.values + query * stride_;
    const float sink = layer_.sink_weight(head_of(query), merged_.maxima[query]);
    const float inverse = layer_.op.v_scale / (merged_.totals[query] + sink);
    for (int i = 0; i < head_size_; ++i) output[i] = sums[i] * inverse;
  }
}

}  // namespace trtstack::cpu
