#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<MergeRowsOp>(Catalog& catalog) {
  catalog.add(MergeRowsOp{4, false, catalog.rows(288), catalog.rows(1152)});
  catalog.add(MergeRowsOp{9, true, catalog.rows(1152), catalog.rows(1152)});
}

template <>
std::string describe(const MergeRowsOp& op, const Case& /*test*/) {
  return message("merged rows: ", op.count, " of width ", op.input.width,
                 note(op.averages, "mean"));
}

template <>
void fill(MergeRowsOp& op, Planner& /*planner*/) {
  op.output.rows = Rows::kOutputs;
}

}  // namespace trtstack::self_test
