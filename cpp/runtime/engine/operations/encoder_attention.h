#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// Every token attends to all of its slice, in both directions. Nothing is cached.
struct EncoderAttentionOp {
  static constexpr std::string_view kName = "encoder_attention";
  static constexpr std::int32_t kHeadMultiple = 8;
  static constexpr std::int32_t kMaxHeadSize = 128;

  std::int32_t num_heads = 0;
  float scale = 0;        // of the scores
  bool in_int16 = false;  // on the CPU: Q, K, V and the softmax's weights are rounded to that
  Value qkv;              // [tokens, 3 * heads * head size]: all of Q, then K, then V
  Value output;           // [tokens, heads * head size]

  std::int32_t head_size() const { return output.width / num_heads; }

  static void fields(auto& op, auto&& field) {
    field("num_heads", op.num_heads);
    field("scale", op.scale);
    field("in_int16", op.in_int16, kDefaulted);
    field("qkv", op.qkv);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(plan.kv_groups.empty(), "a plan with a KV cache gives it only parts of a sequence");
    check_range("num_heads", num_heads, kMaxLayersOrHeads);
    require(scale > 0, "'scale' must be positive");
    require(output.width % (num_heads * kHeadMultiple) == 0 && head_size() <= kMaxHeadSize,
            "its head size must be a multiple of ", kHeadMultiple, ", up to ", kMaxHeadSize);
    check_shape("qkv", qkv, Rows::kTokens, 3 * output.width);
    check_shape("output", output, Rows::kTokens, qkv.width / 3);
  }
};

}  // namespace trtstack
