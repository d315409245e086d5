#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<SelectRowsOp>(Catalog& catalog) {
  catalog.add(SelectRowsOp{catalog.rows(4096), catalog.rows(4096)});
}

template <>
std::string describe(const SelectRowsOp& op, const Case& /*test*/) {
  return message("row selection: width ", op.input.width);
}

template <>
void fill(SelectRowsOp& op, Planner& /*planner*/) {
  op.output.rows = Rows::kOutputs;
}

}  // namespace trtstack::self_test
