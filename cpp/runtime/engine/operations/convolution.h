#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// A causal convolution of each column alone, over the tokens of a sequence:
//   output[t] = activation(bias + sum over j of taps[j] * input[t - 3 + j])
// Its state is the last three inputs, oldest first, in float32.
struct ConvolutionOp {
  static constexpr std::string_view kName = "convolution";
  static constexpr int kTaps = 4;  // a shorter one starts with zeros

  std::vector<Constant> taps;  // each float32 [width]
  std::optional<Constant> bias;
  Activation activation = Activation::kIdentity;
  std::size_t state_offset = 0;
  Value input;
  Value output;

  std::size_t state_floats() const { return std::size_t{kTaps - 1} * input.width; }

  static void fields(auto& op, auto&& field) {
    field("taps", op.taps);
    field("bias", op.bias);
    field("activation", op.activation);
    field("state_offset", op.state_offset);
    field("input", op.input);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    require(taps.size() == kTaps, "it must have ", kTaps, " 'taps'");
    require(input.width % kStateMultiple == 0, "its width must be a multiple of ", kStateMultiple);
    for (const Constant& tap : taps) check_array("taps", tap, DataType::kFloat32, input.width);
    check_array("bias", bias, DataType::kFloat32, input.width);
    check_shape("input", input, Rows::kTokens, input.width);
    check_shape("output", output, Rows::kTokens, input.width);
    check_state(plan, state_offset, state_floats());
  }
};

}  // namespace trtstack
