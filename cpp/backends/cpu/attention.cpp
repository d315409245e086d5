// Paged attention. A step first writes all its K and V to the cache; then tiles of queries attend
// to what the cache holds.
//
// A query walks the positions that it sees in spans aligned to absolute positions, with a running
// softmax, and adds values in order of position. None of that depends on the tile that it is in, so
// prefill and decode give the same bits. A slot that it does not see never enters its sums.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include "backends/cpu/kv_layout.h"
#include "backends/cpu/operations.h"
#include "runtime/arithmetic.h"
#include "runtime/message.h"

namespace trtstack::cpu {
namespace {

constexpr int kSpan = 256;        // positions; a multiple of every block size
constexpr int kTileQueries = 12;  // that share each reading of K and V, unless a group has more

struct Range {
  int begin;
  int end;
};

// What is fixed about one attention operation.
struct Layer {
  AttentionOp op;
  KvGroup group;
  KvLayout layout;
  Context& context;
  RopeTable* rope = nullptr;
  bool fills_rope = false;  // it is the table's first user in the plan

  int group_size() const { return op.num_heads / group.num_kv_heads; }
  int tile_tokens() const { return std::max(1, kTileQueries / group_size()); }
  int padded_head_size() const { return round_up(group.head_size, kPanelRows); }
  // Room for TileAttention's arrays, in whole cache lines.
  std::size_t scratch_per_worker() const {
    const int per_query = kSpan + 2 * padded_head_size() + kPanelRows;
    return static_cast<std::size_t>(per_query) * tile_tokens() * group_size();
  }
  float* scratch(int worker) const {
    return context.attention_scratch.data() + worker * scratch_per_worker();
  }
  const KvPool& pool() const { return context.memory->kv_pools[op.kv_group]; }
  const BlockId* block_table(int token) const {
    return &context.step.batch->block_tables[op.kv_group][context.step.first_blocks[token]];
  }
  // Heads are numbered through Q, then K, then V.
  const float* head_of(int token, int head) const {
    return context.row_of(op.qkv, token) + head * group.head_size;
  }
  void copy_rotated(int token, int head, float* output) const {
    std::copy_n(head_of(token, head), group.head_size, output);
    if (rope != nullptr) rope->rotate(token, output);
  }
};

// The queries of some consecutive tokens of one sequence, in the heads that share one KV head.
class TileAttention {
 public:
  TileAttention(const Layer& layer, Range tokens, int kv_head, int worker)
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
        sums_(queries_ + num_queries_ * stride_),
        maxima_(sums_ + num_queries_ * stride_),
        totals_(maxima_ + num_queries_) {}

  void run() {
    load_queries();
    const int begin = window_start(0);
    for (span_ = begin - begin % kSpan; span_ < first_position_ + num_tokens_; span_ += kSpan) {
      score({seen_by(0).begin, seen_by(num_tokens_ - 1).end});
      for (int query = 0; query < num_queries_; ++query) weigh(query);
      add_span_values();
    }
    store_outputs();
  }

 private:
  int window_start(int token) const {
    const auto window = layer_.group.window;
    return window ? std::max(0, first_position_ + token + 1 - *window) : 0;
  }

  // The positions of the current span that a token sees. It may be empty, or even reversed.
  Range seen_by(int token) const {
    return {std::max(span_, window_start(token)),
            std::min(span_ + kSpan, first_position_ + token + 1)};
  }

  int head_of(int query) const { return kv_head_ * group_size_ + query % group_size_; }
  int block_end(int position) const { return (position | (block_size_ - 1)) + 1; }
  const std::byte* keys_at(int position) const {
    return layer_.layout.keys(layer_.pool(), blocks_[position / block_size_], kv_head_,
                              position % block_size_);
  }
  const std::byte* values_at(int position) const {
    return layer_.layout.values(layer_.pool(), blocks_[position / block_size_], kv_head_,
                                position % block_size_);
  }

  void load_queries() {
    const float scale = layer_.op.scale;
    for (int query = 0; query < num_queries_; ++query) {
      float* row = queries_ + query * stride_;
      layer_.copy_rotated(first_token_ + query / group_size_, head_of(query), row);
      for (int i = 0; i < head_size_; ++i) row[i] *= scale;
    }
    std::fill_n(sums_, num_queries_ * stride_, 0.0F);
    std::fill_n(maxima_, num_queries_, std::numeric_limits<float>::lowest());
    std::fill_n(totals_, num_queries_, 0.0F);
  }

  // Scores whole panels, so those outside `positions` may be anything.
  void score(Range positions) {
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
          .y = scores_ + (at - span_),
          .y_stride = kSpan,
          .accumulate = false,
          .prefetch_distance = next - keys,
      });
      at = end;
    }
  }

  // Turns a query's scores into weights, relative to the largest score that it has met.
  void weigh(int query) {
    const auto [begin, end] = seen_by(query / group_size_);
    if (begin >= end) return;
    float* scores = scores_ + query * kSpan + (begin - span_);
    const float largest = kernels_.maximum(scores, end - begin);
    if (largest > maxima_[query]) {
      if (totals_[query] != 0) {
        const float shrink = std::exp(maxima_[query] - largest);
        totals_[query] *= shrink;
        float* sums = sums_ + query * stride_;
        for (int i = 0; i < head_size_; ++i) sums[i] *= shrink;
      }
      maxima_[query] = largest;
    }
    totals_[query] += kernels_.exponentiate(scores, end - begin, maxima_[query], scores);
  }

  // The positions that every token sees are done together, and the ragged edges token by token.
  void add_span_values() {
    const int shared_begin = seen_by(num_tokens_ - 1).begin;
    const int shared_end = std::max(shared_begin, seen_by(0).end);
    for (int t = 0; t < num_tokens_; ++t) {
      add_values({t, t + 1}, {seen_by(t).begin, std::min(seen_by(t).end, shared_begin)});
    }
    add_values({0, num_tokens_}, {shared_begin, shared_end});
    for (int t = 0; t < num_tokens_; ++t) add_values({t, t + 1}, {shared_end, seen_by(t).end});
  }

  void add_values(Range tokens, Range positions) {
    const int first_query = tokens.begin * group_size_;
    for (int at = positions.begin; at < positions.end;) {
      const int end = std::min(block_end(at), positions.end);
      const std::byte* values = values_at(at);
      const std::byte* next = values;
      if (end < positions.end) {
        next = values_at(end);
      } else if (end == span_ + kSpan && end < first_position_ + num_tokens_) {
        next = keys_at(end);
      }
      kernels_.multiply_floats({
          .element = layer_.group.dtype,
          .panels = values,
          .panel_stride = kPanelRows,
          .column_stride = head_size_,
          .num_panels = stride_ / kPanelRows,
          .num_columns = end - at,
          .x = scores_ + first_query * kSpan + (at - span_),
          .x_stride = kSpan,
          .num_rows = (tokens.end - tokens.begin) * group_size_,
          .y = sums_ + first_query * stride_,
          .y_stride = stride_,
          .accumulate = true,
          .prefetch_distance = next - values,
      });
      at = end;
    }
  }

  void store_outputs() const {
    for (int query = 0; query < num_queries_; ++query) {
      float* output = layer_.context.row_of(layer_.op.output, first_token_ + query / group_size_) +
                      head_of(query) * head_size_;
      const float* sums = sums_ + query * stride_;
      const float inverse = 1 / totals_[query];
      for (int i = 0; i < head_size_; ++i) output[i] = sums[i] * inverse;
    }
  }

  const Layer& layer_;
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
  float* const queries_;  // [query, stride_]
  float* const sums_;     // [query, stride_]: of weighted values
  float* const maxima_;   // [query]
  float* const totals_;   // [query]: of weights
  int span_ = 0;          // the first position of the current span
};

void write_cache(const Layer& layer) {
  constexpr int kMinTokens = 2;
  const Step& step = layer.context.step;
  const int block_size = layer.context.limits.tokens_per_block;
  const int num_kv_heads = layer.group.num_kv_heads;
  const int num_tokens = step.num_rows(layer.op.qkv);
  layer.context.pool.for_ranges(num_tokens, kMinTokens, [&](int begin, int end, int worker) {
    float* key = layer.scratch(worker);
    for (int token = begin; token < end; ++token) {
      const int position = step.positions[token];
      if (layer.fills_rope) layer.rope->set_position(token, position);
      const BlockId block = layer.block_table(token)[position / block_size];
      for (int head = 0; head < num_kv_heads; ++head) {
        layer.copy_rotated(token, layer.op.num_heads + head, key);
        layer.layout.store(layer.pool(), block, head, position % block_size, key,
                           layer.head_of(token, layer.op.num_heads + num_kv_heads + head));
      }
    }
  });
}

void attend(const Layer& layer, std::vector<Range>& tiles) {
  tiles.clear();
  for (const SequenceSlice& slice : layer.context.step.batch->slices) {
    const int end = slice.first_token + slice.num_tokens;
    for (int token = slice.first_token; token < end; token += layer.tile_tokens()) {
      tiles.push_back({token, std::min(end, token + layer.tile_tokens())});
    }
  }
  // Neighbouring items share a KV head, whose pages then stay in the thread's cache.
  const auto num_tiles = static_cast<int>(tiles.size());
  const int num_items = num_tiles * layer.group.num_kv_heads;
  layer.context.pool.for_ranges(num_items, 1, [&](int begin, int end, int worker) {
    for (int item = begin; item < end; ++item) {
      TileAttention(layer, tiles[item % num_tiles], item / num_tiles, worker).run();
    }
  });
}

void share_rope_table(const Rope& rope, Layer& layer) {
  Context& context = layer.context;
  const std::span frequencies(context.memory->address<float>(rope.inverse_frequencies),
                              rope.inverse_frequencies.size / sizeof(float));
  for (const auto& table : context.rope_tables) {
    if (table->matches(frequencies, rope.magnitude)) layer.rope = table.get();
  }
  if (layer.rope != nullptr) return;
  context.rope_tables.push_back(std::make_unique<RopeTable>(
      frequencies, rope.magnitude, context.limits.max_tokens, context.host_memory));
  layer.rope = context.rope_tables.back().get();
  layer.fills_rope = true;
}

}  // namespace

Kernel bind_attention(const AttentionOp& op, const KvGroup& group, Context& context) {
  if (group.dtype != DataType::kFloat32 && group.dtype != DataType::kFloat16 &&
      group.dtype != DataType::kBFloat16) {
    throw std::runtime_error(
        message("the cpu back end has no KV cache of type ", name_of(group.dtype)));
  }
  if (op.k_scale != 1 || op.v_scale != 1) {
    throw std::runtime_error("the cpu back end does not support k_scale or v_scale");
  }
  Layer layer{op, group, KvLayout(group, op.kv_layer, context.limits.tokens_per_block), context};
  if (op.rope) share_rope_table(*op.rope, layer);
  context.attention_scratch.reserve(context.host_memory,
                                    layer.scratch_per_worker() * context.pool.size());
  return [layer, tiles = std::vector<Range>()]() mutable {
    write_cache(layer);
    attend(layer, tiles);
  };
}

}  // namespace trtstack::cpu
