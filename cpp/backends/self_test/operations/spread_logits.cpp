#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<SpreadLogitsOp>(Catalog& catalog) {
  catalog.add(SpreadLogitsOp{.input = catalog.rows(200), .output = {.width = 1000}});
}

template <>
std::string describe(const SpreadLogitsOp& op, const Case& /*test*/) {
  return message("spreading logits: ", op.input.width, " over ", op.output.width);
}

template <>
void fill(SpreadLogitsOp& op, Planner& planner) {
  std::vector<float> columns(op.output.width);
  for (float& column : columns)
    column = static_cast<float>(planner.random.below(2 * op.input.width));
  op.columns = planner.store(bytes_in(columns));
  op.absent = -2;
}

}  // namespace trtstack::self_test
