#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<ConvolutionOp>(Catalog& catalog) {
  ConvolutionOp op{.input = catalog.rows(1040), .output = catalog.rows(1040)};
  if (catalog.type == DataType::kFloat16) {
    op.bias = kPresent;
    op.activation = Activation::kSilu;
  }
  catalog.add(op);
}

template <>
std::string describe(const ConvolutionOp& op, const Case& /*test*/) {
  return message("convolution: width ", op.input.width, ", ", name_of(op.activation),
                 note(op.bias.has_value(), "bias"));
}

template <>
void fill(ConvolutionOp& op, Planner& planner) {
  op.taps.resize(ConvolutionOp::kTaps);
  for (Constant& tap : op.taps) tap = planner.floats(op.input.width, -1, 1);
  if (op.bias) op.bias = planner.floats(op.input.width, -1, 1);
  op.state_offset = kAlignment;
  planner.result.plan.state_bytes = kAlignment + sizeof(float) * op.state_floats();
}

}  // namespace trtstack::self_test
