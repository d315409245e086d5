#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// A row of an image (see Batch::image_runs) takes its columns from `first` on, in place of the
// input or added to it. Any other row is the input, or zero without one.
struct ImageInputOp {
  static constexpr std::string_view kName = "image_input";

  std::int32_t first = 0;
  bool adds = false;
  std::optional<Value> input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("first", op.first);
    field("adds", op.adds);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(first <= plan.image_width - output.width, "it reads past the plan's 'image_width'");
    check_shape("input", input, Rows::kTokens, output.width);
    check_shape("output", output, Rows::kTokens, output.width);
  }
};

}  // namespace trtstack
