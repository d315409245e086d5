#pragma once

#include <algorithm>

#include "runtime/engine/checks.h"

namespace trtstack {

// An MLP. If it is gated, gate_up's rows alternate as in a gated LinearOp.
struct Expert {
  Weight gate_up;
  Weight down;

  static void fields(auto& expert, auto&& field) {
    field("gate_up", expert.gate_up);
    field("down", expert.down);
  }
};

// Scores are the logits' sigmoids, and experts are chosen by score + selection_bias. They form
// equal groups of consecutive ids, and only the top_groups whose best two have the largest sum take
// part.
struct SigmoidRouting {
  static constexpr std::int32_t kMaxExperts = 1024;
  static constexpr std::int32_t kMaxGroups = 32;

  Constant selection_bias;  // float32 [num_experts]
  std::int32_t num_groups = 1;
  std::int32_t top_groups = 1;

  static void fields(auto& rule, auto&& field) {
    field("selection_bias", rule.selection_bias);
    field("num_groups", rule.num_groups);
    field("top_groups", rule.top_groups);
  }

  void check(std::int32_t num_experts, std::int32_t top_k) const {
    check_range("num_experts", num_experts, kMaxExperts);
    check_array("selection_bias", selection_bias, DataType::kFloat32, num_experts);
    check_range("num_groups", num_groups, std::min(kMaxGroups, num_experts / 2));
    require(num_experts % num_groups == 0, "'num_groups' does not divide 'num_experts'");
    check_range("top_groups", top_groups, num_groups);
    check_range("top_k", top_k, num_experts / num_groups * top_groups);
  }
};

// Before the activation f, which then gives f(alpha * g) / alpha * (u + up_offset):
//   g = min(gate, limit), u = up clamped to [-limit, limit]
struct GateClamp {
  float limit = 0;
  float alpha = 1;
  float up_offset = 0;

  static void fields(auto& clamp, auto&& field) {
    field("limit", clamp.limit);
    field("alpha", clamp.alpha);
    field("up_offset", clamp.up_offset);
  }
};

// A row's scores are the float32 softmax of its router logits, unless `sigmoid` is set. It keeps
// the top_k best, ties going to the lowest id; `normalize` rescales their scores to sum to 1. The
// float32 sum of score * expert(input) runs over the kept experts that this rank holds, in
// ascending order of id. output = scale * sum + addend
struct ExpertsOp {
  static constexpr std::string_view kName = "experts";

  std::vector<Expert> experts;  // all of one shape, element type, group size and layout
  std::int32_t first_expert = 0;
  std::int32_t num_experts = 0;  // on all ranks
  std::int32_t top_k = 0;
  bool normalize = true;
  std::optional<SigmoidRouting> sigmoid;
  float scale = 1;
  Activation activation = Activation::kSilu;
  std::optional<GateClamp> clamp;
  bool weighs_input = false;  // the sum is of expert(score * input) instead
  // These three are float32, and of the experts held.
  std::optional<Constant> gate_up_bias;   // [experts, gate_up's rows]
  std::optional<Constant> down_bias;      // [experts, down's rows]
  std::optional<Constant> expert_scales;  // [experts]: of each one's output
  Value router_logits;                    // columns past num_experts are padding
  Value input;
  std::optional<Value> addend;
  Value output;
  bool gated = true;  // otherwise gate_up makes only what the activation takes

  static void fields(auto& op, auto&& field) {
    field("experts", op.experts);
    field("first_expert", op.first_expert, kDefaulted);
    field("num_experts", op.num_experts);
    field("top_k", op.top_k);
    field("normalize", op.normalize);
    field("sigmoid", op.sigmoid);
    field("scale", op.scale, kDefaulted);
    field("activation", op.activation);
    field("gated", op.gated, kDefaulted);
    field("clamp", op.clamp);
    field("weighs_input", op.weighs_input, kDefaulted);
    field("gate_up_bias", op.gate_up_bias);
    field("down_bias", op.down_bias);
    field("expert_scales", op.expert_scales);
    field("input", op.input);
    field("addend", op.addend);
    field("router_logits", op.router_logits);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    check_range("num_experts", num_experts, kMaxLayersOrHeads);
    check_range("top_k", top_k, num_experts);
    if (sigmoid) sigmoid->check(num_experts, top_k);
    require(!experts.empty() && first_expert + std::ssize(experts) <= num_experts,
            "its experts are not among the ", num_experts, " of the layer");
    const Expert& first = experts.front();
    for (const Expert& expert : experts) {
      check_like(expert.gate_up, first.gate_up);
      check_like(expert.down, first.down);
    }
    require(first.gate_up.rows == (gated ? 2 : 1) * first.down.columns,
            "an expert's two matrices do not match");
    require(gated || !(clamp || weighs_input || gate_up_bias),
            "only gated experts can have 'clamp', 'weighs_input' or 'gate_up_bias'");
    require(!clamp || (clamp->limit > 0 && clamp->alpha > 0),
            "a clamp's 'limit' and 'alpha' must be positive");
    const std::size_t held = experts.size();
    check_array("gate_up_bias", gate_up_bias, DataType::kFloat32, held * first.gate_up.rows);
    check_array("down_bias", down_bias, DataType::kFloat32, held * first.down.rows);
    check_array("expert_scales", expert_scales, DataType::kFloat32, held);
    require(router_logits.rows == input.rows && router_logits.width >= num_experts,
            "'router_logits' must have a column for each expert, and the rows of 'input'");
    check_shape("input", input, input.rows, first.gate_up.columns);
    check_shape("addend", addend, input.rows, first.down.rows);
    check_shape("output", output, input.rows, first.down.rows);
  }

  static void check_like(const Weight& weight, const Weight& first) {
    require(weight.rows == first.rows && weight.columns == first.columns &&
                weight.element == first.element && weight.group_size == first.group_size &&
                weight.layout == first.layout && weight.activations == first.activations,
            "'", weight.name, "' differs in shape or format from '", first.name, "'");
  }
};

}  // namespace trtstack
