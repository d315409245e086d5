#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// A gated MLP. gate_up's rows alternate as in a gated LinearOp.
struct Expert {
  Weight gate_up;
  Weight down;

  static void fields(auto& expert, auto&& field) {
    field("gate_up", expert.gate_up);
    field("down", expert.down);
  }
};

// A row takes the float32 softmax of its router logits and keeps the top_k largest, ties going to
// the lowest id; `normalize` rescales those to sum to 1. Its output is the float32 sum, in
// ascending order of id, of weight * expert(input) over the kept experts that this rank holds.
struct ExpertsOp {
  static constexpr std::string_view kName = "experts";

  std::vector<Expert> experts;  // all of one shape, element type, group size and layout
  std::int32_t first_expert = 0;
  std::int32_t num_experts = 0;  // on all ranks
  std::int32_t top_k = 0;
  bool normalize = true;
  Activation activation = Activation::kSilu;
  Value router_logits;  // columns past num_experts are padding
  Value input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("experts", op.experts);
    field("first_expert", op.first_expert, kDefaulted);
    field("num_experts", op.num_experts);
    field("top_k", op.top_k);
    field("normalize", op.normalize);
    field("activation", op.activation);
    field("input", op.input);
    field("router_logits", op.router_logits);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    check_range("num_experts", num_experts, kMaxLayersOrHeads);
    check_range("top_k", top_k, num_experts);
    require(!experts.empty() && first_expert + std::ssize(experts) <= num_experts,
            "its experts are not among the ", num_experts, " of the layer");
    const Expert& first = experts.front();
    for (const Expert& expert : experts) {
      check_like(expert.gate_up, first.gate_up);
      check_like(expert.down, first.down);
    }
    require(first.gate_up.rows == 2 * first.down.columns, "an expert's two matrices do not match");
    require(router_logits.rows == input.rows && router_logits.width >= num_experts,
            "'router_logits' must have a column for each expert, and the rows of 'input'");
    check_shape("input", input, input.rows, first.gate_up.columns);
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
