#include "backends/self_test/operations.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {

template <>
void add_cases<ExpertsOp>(Catalog& catalog) {
  constexpr std::int32_t kExperts = 6;
  for (Weight format : catalog.formats()) {
    if (has_fp8_activations(format)) continue;
    format.permutation = format.pre_quant_scale = std::nullopt;
    const Expert expert{shaped(format, 256, 128), shaped(format, 128, 128)};
    catalog.add(
        ExpertsOp{.experts = std::vector(kExperts - 1, expert),
                  .first_expert = 1,
                  .num_experts = kExperts,
                  .top_k = 2,
                  .router_logits = {.dtype = DataType::kFloat32, .width = round_up(kExperts, 16)},
                  .input = catalog.rows(128),
                  .output = catalog.rows(128)});
  }
}

template <>
std::string describe(const ExpertsOp& op, const Case& /*test*/) {
  return message("experts: top ", op.top_k, " of ", op.num_experts, ", ", op.experts.size(),
                 " held, ", format_of(op.experts.front().gate_up), ", then ",
                 format_of(op.experts.front().down), note_of(op.activation),
                 note(op.normalize, "normalized"),
                 note(op.router_logits.dtype == DataType::kFloat32, "float32 router"));
}

template <>
void fill(ExpertsOp& op, Planner& planner) {
  for (Expert& expert : op.experts) {
    planner.fill(expert.gate_up, expert.gate_up.rows);
    planner.fill(expert.down, expert.down.rows);
  }
}

}  // namespace trtstack::self_test
