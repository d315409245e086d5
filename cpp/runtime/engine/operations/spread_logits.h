#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// Puts the logits of a draft head's smaller vocabulary in the places of the model's own:
//   output[t] = input[columns[t] - 1], or `absent` where the input has no such column.
struct SpreadLogitsOp {
  static constexpr std::string_view kName = "spread_logits";

  Constant columns;  // float32 [the output's width]
  float absent = 0;
  Value input;
  Value output;  // float32

  bool has_own_type(const Value& value) const { return value == output; }

  static void fields(auto& op, auto&& field) {
    field("columns", op.columns);
    field("absent", op.absent);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    check_array("columns", columns, DataType::kFloat32, output.width);
    require(output.dtype == DataType::kFloat32 && output.rows == input.rows,
            "'output' must be float32, with the rows of 'input'");
  }
};

}  // namespace trtstack
