#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<ElementwiseOp>(Catalog& catalog) {
  const Value row = catalog.rows(1152);
  catalog.add(ElementwiseOp{.gains = kPresent,
                            .factor = row,
                            .addend = row,
                            .bias = kPresent,
                            .activation = Activation::kSilu,
                            .input = row,
                            .output = row});
  const Value logits{.dtype = DataType::kFloat32, .width = 1088};
  catalog.add(ElementwiseOp{.bias = kPresent, .soft_cap = 1, .input = logits, .output = logits});
  for (const bool interleaved : {false, true}) {
    const Rope rope{.inverse_frequencies = {.size = 36 * sizeof(float)}};
    catalog.add(ElementwiseOp{.rotation = Rotation{rope, 96, interleaved},
                              .position_scale = PositionScale{},
                              .input = row,
                              .output = row});
  }
}

template <>
std::string describe(const ElementwiseOp& op, const Case& /*test*/) {
  const Rotation rotation = op.rotation.value_or(Rotation{});
  return message(
      "elementwise: width ", op.input.width, note(op.input.dtype == DataType::kFloat32, "float32"),
      note(op.rotation.has_value(), "RoPE over ", 2 * rotation.rope.num_pairs(), " of ",
           rotation.head_size),
      note(!rotation.rope.axes.empty(), "axes"), note(rotation.interleaved, "interleaved"),
      note(op.position_scale.has_value(), "scale by position"), note(op.gains.has_value(), "gains"),
      note(op.factor.has_value(), "product"), note(op.addend.has_value(), "sum"),
      note(op.bias.has_value(), "bias"), note_of(op.activation),
      note(op.soft_cap.has_value(), "soft cap"));
}

template <>
void fill(ElementwiseOp& op, Planner& planner) {
  if (op.rotation) planner.fill(op.rotation->rope);
  if (op.position_scale) op.position_scale = {0.3F, 20};
  op.scale = 1.25F;
  if (op.gains) op.gains = planner.floats(op.input.width, 0.5F, 1.5F);
  if (op.bias) op.bias = planner.floats(op.input.width, -1, 1);
  if (op.soft_cap) op.soft_cap = kSoftCap;
}

}  // namespace trtstack::self_test
