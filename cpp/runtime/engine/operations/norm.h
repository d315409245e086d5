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
  // With it, each head is normalized alone, by one scale of that size. It has no residual or bias.
  std::optional<std::int32_t> head_size;
  Constant scale;                // float32 [width]
  std::optional<Constant> bias;  // float32 [width]
  Value input;
  std::optional<Value> residual;
  Value output;
  std::optional<Value> sum;  // only with a residual, and only where something reads it

  std::int32_t normed_width() const { return head_size.value_or(input.width); }

  static void fields(auto& op, auto&& field) {
    field("kind", op.kind);
    field("epsilon", op.epsilon);
    field("head_size", op.head_size);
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
    require(!head_size || (*head_size > 0 && input.width % *head_size == 0 && !residual && !bias),
            "a norm of heads takes whole heads, and no residual or bias");
    check_array("scale", scale, DataType::kFloat32, normed_width());
    check_array("bias", bias, DataType::kFloat32, input.width);
    check_shape("residual", residual, input.rows, input.width);
    check_shape("output", output, input.rows, input.width);
    check_shape("sum", sum, input.rows, input.width);
  }
};

}  // namespace trtstack
