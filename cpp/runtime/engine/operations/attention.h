#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/engine/checks.h"

namespace trtstack {

inline constexpr std::int32_t kRopeAxes = 3;
inline constexpr std::size_t kMaxAxisPairs = 256;

// Dimension i of a head pairs with i + n, n being the number of frequencies. The angle is the
// float32 product of position and frequency; cosine and sine are multiplied by `magnitude`.
struct Rope {
  Constant inverse_frequencies;  // float32 [n], 2n <= head size
  float magnitude = 1;
  std::optional<Constant> long_inverse_frequencies;  // in their place, for SequenceSlice::is_long
  std::vector<std::int32_t> axes;  // [n], if any: which part of a RopePosition turns each pair

  std::int32_t num_pairs() const {
    return static_cast<std::int32_t>(inverse_frequencies.size / sizeof(float));
  }
  auto operator<=>(const Rope&) const = default;

  static void fields(auto& rope, auto&& field) {
    field("inverse_frequencies", rope.inverse_frequencies);
    field("magnitude", rope.magnitude);
    field("long_inverse_frequencies", rope.long_inverse_frequencies);
    field("axes", rope.axes, kDefaulted);
  }

  void check(const PlanSizes& plan, std::int32_t head_size) const {
    const std::size_t count = inverse_frequencies.size / sizeof(float);
    check_array("inverse_frequencies", inverse_frequencies, DataType::kFloat32, count);
    check_array("long_inverse_frequencies", long_inverse_frequencies, DataType::kFloat32, count);
    require(!long_inverse_frequencies || plan.max_short_length,
            "'long_inverse_frequencies' needs the plan's 'max_short_length'");
    require(count > 0 && 2 * count <= static_cast<std::size_t>(head_size), count,
            " RoPE frequencies do not suit heads of ", head_size);
    const auto is_axis = [](std::int32_t axis) { return axis < kRopeAxes; };
    require(axes.empty() || (axes.size() == count && count <= kMaxAxisPairs &&
                             std::ranges::all_of(axes, is_axis) && !long_inverse_frequencies),
            "'axes' must give 0, 1 or 2 for each frequency, of at most ", kMaxAxisPairs,
            " and with no long ones");
  }
};

// A factor that grows with a token's position.
struct PositionScale {
  float beta = 0;
  std::int32_t period = 1;
  std::int32_t offset = 0;  // 1 where positions count from 1

  float at(std::int32_t position) const {
    const std::int32_t periods = (position + offset) / period;
    return 1 + beta * std::log1p(static_cast<float>(periods));
  }

  static void fields(auto& scale, auto&& field) {
    field("beta", scale.beta);
    field("period", scale.period);
    field("offset", scale.offset, kDefaulted);
  }

  void check() const {
    require(period > 0, "'period' must be at least 1");
    require(offset <= 1, "'offset' must be 0 or 1");
  }
};

// An RMS norm over each head of Q and of K.
struct QkNorm {
  Constant q_scale;  // float32 [head size]
  Constant k_scale;
  float epsilon = 0;
  bool normalizes_v = false;  // each head of V too, with no scale

  static void fields(auto& norm, auto&& field) {
    field("q_scale", norm.q_scale);
    field("k_scale", norm.k_scale);
    field("epsilon", norm.epsilon);
    field("normalizes_v", norm.normalizes_v, kDefaulted);
  }
};

// Normalizes and then rotates Q and K, writes K and V to the cache, and attends causally to what
// the cache holds.
struct AttentionOp {
  static constexpr std::string_view kName = "attention";

  std::int32_t num_heads = 0;
  float scale = 0;                // of the scores
  std::optional<float> soft_cap;  // a scaled score s becomes cap * tanh(s / cap)
  std::optional<QkNorm> qk_norm;
  std::optional<Rope> rope;
  std::optional<PositionScale> position_scale;  // of Q, after its norm
  // float32 [heads]: a score that is neither scaled nor capped, and joins the softmax with no value
  std::optional<Constant> sinks;
  // `qkv` is then Q alone, and nothing is written: an earlier operation has filled the layer.
  bool shares_kv = false;
  std::int32_t kv_group = 0;
  std::int32_t kv_layer = 0;  // within the group
  float k_scale = 1;          // an FP8 cache holds K / k_scale and V / v_scale
  float v_scale = 1;
  Value qkv;     // [tokens, (heads + 2 * KV heads) * head size]: all of Q, then K, then V
  Value output;  // [tokens, heads * head size]

  static void fields(auto& op, auto&& field) {
    field("num_heads", op.num_heads);
    field("scale", op.scale);
    field("soft_cap", op.soft_cap);
    field("qk_norm", op.qk_norm);
    field("rope", op.rope);
    field("position_scale", op.position_scale);
    field("sinks", op.sinks);
    field("shares_kv", op.shares_kv, kDefaulted);
    field("kv_group", op.kv_group);
    field("kv_layer", op.kv_layer);
    field("k_scale", op.k_scale, kDefaulted);
    field("v_scale", op.v_scale, kDefaulted);
    field("qkv", op.qkv);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(kv_group < std::ssize(plan.kv_groups), "there is no KV group ", kv_group);
    const KvGroup& group = plan.kv_groups[kv_group];
    require(group.kind == CacheKind::kPagedKv, "its KV group is latent");
    require(kv_layer < group.num_layers, "its KV group has no layer ", kv_layer);
    check_range("num_heads", num_heads, kMaxLayersOrHeads);
    require(num_heads % group.num_kv_heads == 0, num_heads, " heads cannot share ",
            group.num_kv_heads, " KV heads");
    require(scale > 0 && k_scale > 0 && v_scale > 0, "its scales must be positive");
    const std::int32_t written_heads = shares_kv ? 0 : 2 * group.num_kv_heads;
    check_shape("qkv", qkv, Rows::kTokens, (num_heads + written_heads) * group.head_size);
    check_array("sinks", sinks, DataType::kFloat32, num_heads);
    check_shape("output", output, Rows::kTokens, num_heads * group.head_size);
    require(!soft_cap || *soft_cap > 0, "'soft_cap' must be positive");
    if (qk_norm) {
      require(qk_norm->epsilon >= 0, "'epsilon' is negative");
      check_array("q_scale", qk_norm->q_scale, DataType::kFloat32, group.head_size);
      check_array("k_scale", qk_norm->k_scale, DataType::kFloat32, group.head_size);
    }
    if (rope) rope->check(plan, group.head_size);
    if (position_scale) position_scale->check();
  }
};

}  // namespace trtstack
