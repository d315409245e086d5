#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

enum class NormKind : std::uint8_t { kRms, kLayer };
constexpr auto names_of(NormKind /*tag*/) { return std::array{"rms", "layer"}; }

// sum = input + residual, rounded to its type; output = norm(sum) * scale + bias
struct NormOp {
  static constexpr std::string_view kName = "norm";

  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  Constant scale;                // float32 [width]
  std::optional<Constant> bias;  // float32 [width]
  Value input;
  std::optional<Value> residual;
  Value output;
  std::optional<Value> sum;  // only with a residual, and only where something reads it

  static void fields(auto& op, auto&& field) {
    field("kind", op.kind);
    field("epsilon", op.epsilon);
    field("scale", op.scale);
    field("bias", op.bias);
    field("input", op.input);
    field("residual", op.residual);
    field("output", op.output, kWritten);
    field("sum", op.sum, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    require(epsilon >= 0, "'epsilon' is negative");
    require(residual || !sum, "there is a 'sum' but no 'residual'");
    check_array("scale", scale, DataType::kFloat32, input.width);
    check_array("bias", bias, DataType::kFloat32, input.width);
    check_shape("residual", residual, input.rows, input.width);
    check_shape("output", output, input.rows, input.width);
    check_shape("sum", sum, input.rows, input.width);
  }
};

}  // namespace trtstack
