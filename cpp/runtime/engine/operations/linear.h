#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// y = input * weight^T + bias; output = activation(y).
// Gated: the rows alternate gate, up, gate, up, and output[i] = activation(y[2i]) * y[2i + 1].
struct LinearOp {
  static constexpr std::string_view kName = "linear";

  Weight weight;
  std::optional<Constant> bias;  // float32 [weight.rows]
  Activation activation = Activation::kIdentity;
  bool gated = false;
  std::optional<float> soft_cap;  // of the logits only: output = cap * tanh(y / cap)
  Value input;
  Value output;

  static void fields(auto& op, auto&& field) {
    field("weight", op.weight);
    field("bias", op.bias);
    field("activation", op.activation);
    field("gated", op.gated);
    field("soft_cap", op.soft_cap);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    require(!gated || weight.rows % 2 == 0, "a gated weight has an odd number of rows");
    require(!soft_cap || (*soft_cap > 0 && !output.offset),
            "only the logits have a 'soft_cap', and it is positive");
    check_array("bias", bias, DataType::kFloat32, weight.rows);
    check_shape("input", input, input.rows, weight.columns);
    check_shape("output", output, input.rows, weight.rows / (gated ? 2 : 1));
  }
};

}  // namespace trtstack
