#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// output[i] = input[Batch::output_rows[i]]
struct SelectRowsOp {
  static constexpr std::string_view kName = "select_rows";

  Value input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    check_shape("input", input, Rows::kTokens, output.width);
    check_shape("output", output, Rows::kOutputs, input.width);
  }
};

}  // namespace trtstack
