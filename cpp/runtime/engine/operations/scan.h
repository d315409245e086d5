#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

enum class ScanRule : std::uint8_t { kGatedDelta, kMamba2 };
constexpr auto names_of(ScanRule /*tag*/) { return std::array{"gated_delta", "mamba2"}; }

// Linear attention. Each head has a float32 state S [key_size, value_size], which its back end lays
// out. The heads of a group share q and k. Token by token, so that no cut changes a bit:
//   step = softplus(rate + step_bias), decay = exp(-exp(log_decay) * step)
//   S = decay * S + k u^T, and then output = S^T q + skip * v
// Mamba2 has u = step * v. The gated delta rule has u = sigmoid(strength) * (v - decay * S^T k),
// with k normalized to a length of 1, and q to one of 1 / sqrt(key_size).
struct ScanOp {
  static constexpr std::string_view kName = "scan";
  static constexpr float kNormEpsilon = 1e-6F;  // added to a squared length

  ScanRule rule = ScanRule::kGatedDelta;
  std::int32_t num_groups = 0;
  std::int32_t num_heads = 0;
  std::int32_t key_size = 0;
  std::int32_t first_head = 0;  // of this rank, among those of `rates`
  Constant log_decay;           // these three are float32 [heads]
  Constant step_bias;
  std::optional<Constant> skip;
  float least_step = 0;  // a smaller step is raised to it
  std::size_t state_offset = 0;
  Value qkv;     // [tokens, 2 * groups * key_size + heads * value_size]: all of q, then k, then v
  Value rates;   // float32: each head's rate and, for the delta rule, then its strength
  Value output;  // [tokens, heads * value_size]

  std::int32_t value_size() const { return output.width / num_heads; }
  std::int32_t rates_per_head() const { return rule == ScanRule::kGatedDelta ? 2 : 1; }
  std::size_t state_floats() const { return static_cast<std::size_t>(key_size) * output.width; }
  bool has_own_type(const Value& value) const { return value == rates; }

  static void fields(auto& op, auto&& field) {
    field("rule", op.rule);
    field("num_groups", op.num_groups);
    field("num_heads", op.num_heads);
    field("key_size", op.key_size);
    field("first_head", op.first_head, kDefaulted);
    field("log_decay", op.log_decay);
    field("step_bias", op.step_bias);
    field("skip", op.skip);
    field("least_step", op.least_step, kDefaulted);
    field("state_offset", op.state_offset);
    field("qkv", op.qkv);
    field("rates", op.rates);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    check_range("num_heads", num_heads, kMaxLayersOrHeads);
    check_range("num_groups", num_groups, num_heads);
    check_range("key_size", key_size, kMaxLayersOrHeads);
    require(num_heads % num_groups == 0, "'num_groups' does not divide 'num_heads'");
    require(key_size % kStateMultiple == 0 && output.width % (num_heads * kStateMultiple) == 0,
            "its keys and values must be multiples of ", kStateMultiple, " wide");
    check_array("log_decay", log_decay, DataType::kFloat32, num_heads);
    check_array("step_bias", step_bias, DataType::kFloat32, num_heads);
    check_array("skip", skip, DataType::kFloat32, num_heads);
    require(least_step >= 0, "'least_step' is negative");
    check_shape("qkv", qkv, Rows::kTokens, 2 * num_groups * key_size + output.width);
    check_shape("output", output, Rows::kTokens, output.width);
    require(rates.rows == Rows::kTokens && rates.dtype == DataType::kFloat32 && rates != qkv &&
                first_head <= rates.width / rates_per_head() - num_heads,
            "'rates' must be float32, with columns for each of its heads");
    check_state(plan, state_offset, state_floats());
  }
};

}  // namespace trtstack
