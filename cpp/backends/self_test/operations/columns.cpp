#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<ColumnsOp>(Catalog& catalog) {
  const Value row = catalog.rows(1024);
  catalog.add(ColumnsOp{{{row, 0, 1024, 8}, {row, 64, 256, 1032}, {row, 1016, 8, 1400}},
                        catalog.rows(1536)});
}

template <>
std::string describe(const ColumnsOp& op, const Case& /*test*/) {
  return message("columns: width ", op.output.width, ", pieces: ", op.pieces.size());
}

template <>
void fill(ColumnsOp& /*op*/, Planner& /*planner*/) {}

}  // namespace trtstack::self_test
