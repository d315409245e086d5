#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// An RMS norm of each run of `size` columns.
struct GateNorm {
  std::int32_t size = 0;
  Constant scale;  // float32, as wide as the input
  float epsilon = 0;
  bool follows_gate = false;  // otherwise it is of the input

  static void fields(auto& norm, auto&& field) {
    field("size", norm.size);
    field("scale", norm.scale);
    field("epsilon", norm.epsilon);
    field("follows_gate", norm.follows_gate);
  }
};

// output = input * activation(gate), with a norm before or after the product
struct GateOp {
  static constexpr std::string_view kName = "gate";

  Activation activation = Activation::kIdentity;
  std::optional<GateNorm> norm;
  bool is_scalar = false;  // `gate` is then float32, and its first column gates a whole row
  Value input;
  Value gate;
  Value output;

  bool has_own_type(const Value& value) const { return is_scalar && value == gate; }

  static void fields(auto& op, auto&& field) {
    field("activation", op.activation);
    field("norm", op.norm);
    field("is_scalar", op.is_scalar, kDefaulted);
    field("input", op.input);
    field("gate", op.gate);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& /*plan*/) const {
    check_shape("gate", gate, input.rows, is_scalar ? gate.width : input.width);
    require(!is_scalar || (gate.dtype == DataType::kFloat32 && gate != input),
            "a scalar 'gate' must be a float32 value of its own");
    check_shape("output", output, input.rows, input.width);
    if (!norm) return;
    check_range("size", norm->size, input.width);
    require(input.width % norm->size == 0, "its norm's 'size' does not divide its width");
    check_array("scale", norm->scale, DataType::kFloat32, input.width);
    require(norm->epsilon >= 0, "'epsilon' is negative");
  }
};

}  // namespace trtstack
