#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<PoolOp>(Catalog& catalog) {
  for (const PoolRule rule : {PoolRule::kMean, PoolRule::kMax}) {
    catalog.add(PoolOp{rule, catalog.rows(200), {.width = 200}});
  }
  if (catalog.type == DataType::kFloat16) catalog.add(PoolOp{{}, {.width = 16}, {.width = 3}});
}

template <>
std::string describe(const PoolOp& op, const Case& /*test*/) {
  return message("pooling: ", op.rule ? name_of(*op.rule) : "one row", ", width ", op.output.width,
                 note(op.input.dtype == DataType::kFloat32, "from float32"));
}

template <>
void fill(PoolOp& op, Planner& /*planner*/) {
  op.output.rows = Rows::kOutputs;
  if (!op.rule) op.input.rows = Rows::kOutputs;
}

}  // namespace trtstack::self_test
