#include "runtime/engine/plan_check.h"

namespace trtstack {
namespace {

constexpr std::size_t kMaxArenaBytesPerRow = std::size_t{1} << 28U;
constexpr std::size_t kMaxStateBytes = std::size_t{1} << 32U;

std::size_t end_of(const Value& value) {
  return *value.offset + bytes_of(value.dtype, value.width);
}

bool overlap(const Value& a, const Value& b) {
  return a.offset && b.offset && *a.offset < end_of(b) && *b.offset < end_of(a);
}

void check_placement(const Plan& plan, const Operands& operands) {
  for (const Value& input : operands.inputs) {
    require(input.offset.has_value(), "an input has no place in the arena");
  }
  std::vector<Value> values = operands.inputs;
  values.insert(values.end(), operands.outputs.begin(), operands.outputs.end());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Value& value = values[i];
    check_range("width", value.width, kMaxWidth);
    require(!value.offset || (*value.offset <= plan.arena_bytes_per_row &&
                              end_of(value) <= plan.arena_bytes_per_row),
            "a value lies outside the arena");
    if (i < operands.inputs.size()) continue;
    for (std::size_t earlier = 0; earlier < i; ++earlier) {
      require(!overlap(value, values[earlier]), "an output overlaps another of its values");
    }
  }
}

}  // namespace

void check_plan_sizes(const Plan& plan) {
  check_range("vocab_size", plan.vocab_size, kMaxWidth);
  check_range("world_size", plan.world_size, kMaxLayersOrHeads);
  require(plan.rank < plan.world_size, "there is no rank ", plan.rank, " among ", plan.world_size);
  require(plan.num_logits > 0 && plan.first_logit <= plan.vocab_size - plan.num_logits,
          "its logits are not a range of the vocabulary");
  require(plan.arena_bytes_per_row <= kMaxArenaBytesPerRow, "the arena is too large");
  require(plan.max_short_length != 0, "'max_short_length' must be at least 1");
  require(plan.state_bytes <= kMaxStateBytes && plan.state_bytes % kAlignment == 0,
          "'state_bytes' must be a multiple of ", kAlignment, ", up to ", kMaxStateBytes);
  require(plan.state_bytes == 0 || plan.target != "tensorrt",
          "the tensorrt target has no recurrent state");
  require(!plan.outputs.pooled ||
              (plan.world_size == 1 && plan.state_bytes == 0 && plan.target != "tensorrt"),
          "a pooled output needs one rank of the cpu or cuda target, and no recurrent state");
  require(plan.outputs.pooled || !plan.kv_groups.empty(), "the plan has no KV group");
  if (plan.kv_groups.empty()) return;
  const CacheKind kind = plan.target == "tensorrt" ? CacheKind::kPagedKv : plan.kv_groups[0].kind;
  for (const KvGroup& group : plan.kv_groups) {
    require(group.kind == kind, "its KV groups must all be of the kind ", name_of(kind));
  }
}

void check_operation(const Plan& plan, const Operation& operation) {
  check_placement(plan, operands_of(operation));
  const PlanSizes sizes{plan.vocab_size, plan.world_size, plan.max_short_length, plan.kv_groups,
                        plan.state_bytes};
  std::visit([&](const auto& op) { op.check(sizes); }, operation.op);
}

void check_tensorrt_plan(const Plan& plan, const TensorRtEngine& engine) {
  check_range("logits_width", plan.logits_width, kMaxWidth);
  require(plan.logits_width >= plan.num_logits, "the logits are narrower than the vocabulary");
  check_range("num_heads", engine.num_heads, kMaxLayersOrHeads);
  require(engine.max_kv_blocks > 0, "'max_kv_blocks' must be at least 1");
}

void check_logits(const Plan& plan, const Value& logits) {
  int outside_arena = 0;
  for_each_field<Value>(plan.operations, [&](const Value& value, FieldUse /*use*/) {
    outside_arena += value.offset ? 0 : 1;
  });
  require(outside_arena == 1 && !logits.offset &&
              operands_of(plan.operations.back()).outputs.front() == logits,
          "the plan must end in its logits, and only they may be outside the arena");
  require(logits.rows == Rows::kOutputs && logits.dtype == DataType::kFloat32 &&
              (plan.outputs.pooled || logits.width >= plan.num_logits),
          "the logits must be float32 output rows, as wide as the vocabulary");
}

}  // namespace trtstack
