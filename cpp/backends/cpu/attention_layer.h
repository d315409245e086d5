#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/kv_layout.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {

// The queries that share each reading of K and V, unless a group has more.
inline constexpr int kTileQueries = 24;

// What is fixed about one attention operation.
struct AttentionLayer {
  AttentionOp op;
  KvGroup group;
  KvLayout layout;
  Context& context;
  RopeTable* rope = nullptr;
  bool fills_rope = false;  // it is the table's first user in the plan
  DraftAttention in_head = draft_attention_of(*context.plan, context.index);
  std::vector<float> ones = std::vector<float>(group.head_size, 1);

  int group_size() const { return op.num_heads / group.num_kv_heads; }
  int tile_tokens() const { return std::max(1, kTileQueries / group_size()); }
  int padded_head_size() const { return round_up(group.head_size, kPanelRows); }
  int tile_queries() const { return tile_tokens() * group_size(); }
  // The floats in a tile's SoftmaxSums. This and a worker's scratch are whole cache lines.
  std::size_t sums_size() const {
    return round_up((padded_head_size() + 2) * tile_queries(), kPanelRows);
  }
  // Each has its numbers, and with an int16 cache its scale, step and range of positions.
  std::size_t queries_size() const {
    return round_up((padded_head_size() + 4) * tile_queries(), kPanelRows);
  }
  std::size_t scratch_per_worker() const {
    return 2 * sums_size() + queries_size() + static_cast<std::size_t>(kSpan) * tile_queries();
  }
  float* scratch(int worker) const {
    return context.attention_scratch.data() + worker * scratch_per_worker();
  }
  const KvPool& pool() const { return context.memory->kv_pools[op.kv_group]; }
  const BlockId* block_table(int token) const {
    return &context.step.batch->block_tables[op.kv_group][context.step.slices[token]->first_block];
  }
  // Heads are numbered through Q, then K, then V.
  const float* head_of(int token, int head) const {
    return context.row_of(op.qkv, token) + head * group.head_size;
  }
  // What a head's sink adds to a total of exp(score - maximum).
  float sink_weight(int head, float maximum) const {
    return op.sinks ? std::exp(context.memory->address<float>(*op.sinks)[head] - maximum) : 0;
  }
  // A head of V. `room` holds it if it has to be normalized.
  const float* value_of(int token, int kv_head, float* room) const {
    const float* x = head_of(token, op.num_heads + group.num_kv_heads + kv_head);
    if (!op.qk_norm || !op.qk_norm->normalizes_v) return x;
    context.kernels.normalize(NormKind::kRms, x, group.head_size, op.qk_norm->epsilon, ones.data(),
                              room);
    return room;
  }
  // A head of Q or K, normalized, rotated and scaled.
  void copy_rotated(int token, int head, float* output) const {
    const float* x = head_of(token, head);
    if (op.qk_norm) {
      const Constant& scale = head < op.num_heads ? op.qk_norm->q_scale : op.qk_norm->k_scale;
      context.kernels.normalize(NormKind::kRms, x, group.head_size, op.qk_norm->epsilon,
                                context.memory->address<float>(scale), output);
    } else {
      std::copy_n(x, group.head_size, output);
    }
    if (rope != nullptr) rope->rotate(token, output);
    if (op.position_scale && head < op.num_heads) {
      const float scale = op.position_scale->at(context.step.positions[token]);
      for (int i = 0; i < group.head_size; ++i) output[i] *= scale;
    }
  }
};

}  // namespace trtstack::cpu
