#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// output = min(max(input, lowest), highest)
struct ClipOp {
  static constexpr std::string_view kName = "clip";

  float lowest = 0;
  float highest = 0;
  Value input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("lowest", op.lowest);
    field("highest", op.highest);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    require(lowest <= highest, "'lowest' is above 'highest'");
    check_shape("output", output, input.rows, input.width);
  }
};

}  // namespace trtstack
