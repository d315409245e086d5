#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<AllReduceOp>(Catalog& catalog) {
  if (catalog.cards > 1) catalog.add(AllReduceOp{catalog.rows(1024), catalog.rows(1024)}).ranks = 2;
}

template <>
std::string describe(const AllReduceOp& op, const Case& test) {
  return message("all-reduce: ", test.ranks, " ranks, width ", op.input.width);
}

template <>
void fill(AllReduceOp& /*op*/, Planner& /*planner*/) {}

}  // namespace trtstack::self_test
