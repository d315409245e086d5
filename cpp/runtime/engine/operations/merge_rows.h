#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// In a vision tower: each `count` consecutive rows become one, side by side or as their mean.
struct MergeRowsOp {
  static constexpr std::string_view kName = "merge_rows";

  std::int32_t count = 0;
  bool averages = false;
  Value input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("count", op.count);
    field("averages", op.averages);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(count == plan.rows_per_output, "'count' is not the ", plan.rows_per_output,
            " rows that make one output");
    check_range("count", count, kMaxWidth / input.width);
    check_shape("input", input, Rows::kTokens, input.width);
    check_shape("output", output, Rows::kOutputs, input.width * (averages ? 1 : count));
  }
};

}  // namespace trtstack
