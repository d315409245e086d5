#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<NormOp>(Catalog& catalog) {
  const Value row = catalog.rows(4096);
  catalog.add(NormOp{.input = row, .residual = row, .output = row, .sum = row});
  catalog.add(NormOp{.head_size = 128, .input = row, .output = row});
  catalog.add(NormOp{.kind = NormKind::kLayer,
                     .bias = kPresent,
                     .input = catalog.rows(768),
                     .output = catalog.rows(768)});
}

template <>
std::string describe(const NormOp& op, const Case& /*test*/) {
  return message("norm: ", op.kind == NormKind::kRms ? "RMS" : "layer", ", width ", op.input.width,
                 note(op.head_size.has_value(), "heads of ", op.normed_width()),
                 note(op.bias.has_value(), "bias"), note(op.residual.has_value(), "residual"),
                 note(op.sum.has_value(), "sum"));
}

template <>
void fill(NormOp& op, Planner& planner) {
  op.epsilon = kEpsilon;
  op.scale = planner.floats(op.normed_width(), 0.5F, 1.5F);
  if (op.bias) op.bias = planner.floats(op.input.width, -1, 1);
}

}  // namespace trtstack::self_test
