#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<ClipOp>(Catalog& catalog) {
  catalog.add(ClipOp{.input = catalog.rows(1152), .output = catalog.rows(1152)});
}

template <>
std::string describe(const ClipOp& op, const Case& /*test*/) {
  return message("clip: width ", op.input.width);
}

template <>
void fill(ClipOp& op, Planner& /*planner*/) {
  op.lowest = -0.5F;
  op.highest = 1;
}

}  // namespace trtstack::self_test
