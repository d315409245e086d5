#pragma once

#include <algorithm>

#include "runtime/engine/checks.h"

namespace trtstack {

enum class PoolRule : std::uint8_t { kMean, kMax };
constexpr auto names_of(PoolRule /*tag*/) { return std::array{"mean", "max"}; }

// output[i] = the rule over the input's rows from Batch::output_rows[i] to the end of its slice.
// With no rule, the input has output rows already, and its first columns are copied.
struct PoolOp {
  static constexpr std::string_view kName = "pool";

  std::optional<PoolRule> rule;
  Value input;   // of the activations' type, or float32
  Value output;  // float32

  bool has_own_type(const Value& value) const { return value.dtype == DataType::kFloat32; }

  static void fields(auto& op, auto&& field) {
    field("rule", op.rule);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(!rule || plan.kv_groups.empty(), "a plan with a KV cache has only parts of a sequence");
    require(output.dtype == DataType::kFloat32, "'output' must be float32");
    check_shape("input", input, rule ? Rows::kTokens : Rows::kOutputs, input.width);
    check_shape("output", output, Rows::kOutputs, std::min(output.width, input.width));
  }
};

}  // namespace trtstack
