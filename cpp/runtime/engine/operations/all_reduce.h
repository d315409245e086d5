#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// output = the float32 sum of every rank's input, in rank order
struct AllReduceOp {
  static constexpr std::string_view kName = "all_reduce";

  Value input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(plan.world_size > 1, "an engine of one rank has nothing to sum");
    check_shape("output", output, input.rows, input.width);
  }
};

}  // namespace trtstack
