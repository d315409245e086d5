#pragma once

#include "runtime/engine/operations/attention.h"

namespace trtstack {

// Of each head of a row.
struct Rotation {
  Rope rope;
  std::int32_t head_size = 0;
  bool interleaved = false;  // dimension 2i pairs with 2i + 1 instead

  static void fields(auto& rotation, auto&& field) {
    field("rope", rotation.rope);
    field("head_size", rotation.head_size);
    field("interleaved", rotation.interleaved);
  }
};

// What no fusion took in, computed in float32 and rounded once. Each step is optional:
//   y = rotation(input) * (position_scale * scale) * gains * factor + addend + bias
//   output = soft_cap * tanh(activation(y) / soft_cap)
struct ElementwiseOp {
  static constexpr std::string_view kName = "elementwise";

  std::optional<Rotation> rotation;
  std::optional<PositionScale> position_scale;
  float scale = 1;
  std::optional<Constant> gains;  // float32 [width]
  std::optional<Value> factor;
  std::optional<Value> addend;
  std::optional<Constant> bias;  // float32 [width]
  Activation activation = Activation::kIdentity;
  std::optional<float> soft_cap;
  Value input;
  Value output;

  bool reads_positions() const { return rotation || position_scale; }

  static void fields(auto& op, auto&& field) {
    field("rotation", op.rotation);
    field("position_scale", op.position_scale);
    field("scale", op.scale, kDefaulted);
    field("gains", op.gains);
    field("factor", op.factor);
    field("addend", op.addend);
    field("bias", op.bias);
    field("activation", op.activation, kDefaulted);
    field("soft_cap", op.soft_cap);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    const Rows rows = reads_positions() ? Rows::kTokens : input.rows;
    for_each_field<Value>(*this, [&](const Value& value, FieldUse /*use*/) {
      require(value.rows == rows && value.width == input.width && value.dtype == input.dtype,
              "its values must be alike, and with positions have a row for each token");
    });
    check_array("gains", gains, DataType::kFloat32, input.width);
    check_array("bias", bias, DataType::kFloat32, input.width);
    require(!soft_cap || *soft_cap > 0, "'soft_cap' must be positive");
    if (position_scale) position_scale->check();
    if (!rotation) return;
    rotation->rope.check(plan, rotation->head_size);
    require(input.width % rotation->head_size == 0, "its rows are not whole heads");
  }
};

}  // namespace trtstack
