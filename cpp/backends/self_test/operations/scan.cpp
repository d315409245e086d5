#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<ScanOp>(Catalog& catalog) {
  for (const ScanRule rule : {ScanRule::kGatedDelta, ScanRule::kMamba2}) {
    const std::int32_t width = 4 * (rule == ScanRule::kGatedDelta ? 32 : 48);
    ScanOp op{.rule = rule,
              .num_groups = 2,
              .num_heads = 4,
              .key_size = 128,
              .first_head = 3,
              .qkv = catalog.rows(4 * 128 + width),
              .rates = {.width = 16},
              .output = catalog.rows(width)};
    if (rule == ScanRule::kMamba2) op.skip = kPresent;
    catalog.add(op);
  }
}

template <>
std::string describe(const ScanOp& op, const Case& /*test*/) {
  return message("scan: ", name_of(op.rule), ", ", op.num_heads, " heads of ", op.key_size, " by ",
                 op.value_size(), " in ", op.num_groups, " groups");
}

// Slow decays, so that a state from an earlier step counts.
template <>
void fill(ScanOp& op, Planner& planner) {
  op.log_decay = planner.floats(op.num_heads, -4, -1);
  op.step_bias = planner.floats(op.num_heads, -1, 1);
  if (op.skip) op.skip = planner.floats(op.num_heads, 4, 8);
  op.least_step = op.rule == ScanRule::kMamba2 ? 0.5F : 0;
  op.state_offset = kAlignment;
  planner.result.plan.state_bytes = kAlignment + sizeof(float) * op.state_floats();
}

}  // namespace trtstack::self_test
