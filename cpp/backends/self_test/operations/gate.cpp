#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<GateOp>(Catalog& catalog) {
  const Value rows = catalog.rows(640);
  const bool is_float16 = catalog.type == DataType::kFloat16;
  const GateNorm norm{.size = is_float16 ? 128 : 320, .follows_gate = !is_float16};
  catalog.add(GateOp{Activation::kSilu, norm, false, rows, rows, rows});
  catalog.add(GateOp{
      Activation::kSigmoid, {}, is_float16, rows, is_float16 ? Value{.width = 16} : rows, rows});
}

template <>
std::string describe(const GateOp& op, const Case& /*test*/) {
  const GateNorm norm = op.norm.value_or(GateNorm{});
  return message("gate: width ", op.input.width, ", ", name_of(op.activation),
                 note(op.is_scalar, "scalar"), op.norm ? message(", norm of ", norm.size) : "",
                 note(norm.follows_gate, "gate first"));
}

template <>
void fill(GateOp& op, Planner& planner) {
  if (!op.norm) return;
  op.norm->scale = planner.floats(op.input.width, 0.5F, 1.5F);
  op.norm->epsilon = kEpsilon;
}

}  // namespace trtstack::self_test
