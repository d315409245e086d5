#include "runtime/engine/plan_check.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace trtstack {
namespace {

constexpr std::size_t kMaxArenaBytesPerRow = std::size_t{1} << 28U;
constexpr std::size_t kMaxStateBytes = std::size_t{1} << 32U;

std::int32_t rows_per_output(const Plan& plan) {
  return plan.tower ? plan.tower->patches_per_token() : 1;
}

// A tower's output row has the room of all the patches that make it.
std::size_t end_of(const Plan& plan, const Value& value) {
  const std::size_t sharers = value.rows == Rows::kOutputs ? rows_per_output(plan) : 1;
  return *value.offset + ceil_div(bytes_of(value.dtype, value.width), sharers);
}

bool overlap(const Plan& plan, const Value& a, const Value& b) {
  return a.offset && b.offset && *a.offset < end_of(plan, b) && *b.offset < end_of(plan, a);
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
                              end_of(plan, value) <= plan.arena_bytes_per_row),
            "a value lies outside the arena");
    if (i < operands.inputs.size()) continue;
    for (std::size_t earlier = 0; earlier < i; ++earlier) {
      require(!overlap(plan, value, values[earlier]), "an output overlaps another of its values");
    }
  }
}

void check_head_operation(const Plan& plan, const Operation& operation) {
  require(!std::holds_alternative<ConvolutionOp>(operation.op) &&
              !std::holds_alternative<ScanOp>(operation.op),
          "a draft head cannot have a recurrent state");
  for_each_field<Rope>(operation, [](const Rope& rope, FieldUse /*use*/) {
    require(!rope.long_inverse_frequencies && rope.axes.empty(),
            "a draft head cannot have LongRoPE, or a RoPE with axes");
  });
  require(!std::holds_alternative<ImageInputOp>(operation.op), "a draft head takes no images");
  if (!plan.draft_head->block) return;
  const auto* attention = std::get_if<AttentionOp>(&operation.op);
  require(plan.kv_groups.front().kind == CacheKind::kPagedKv &&
              (attention == nullptr || !plan.kv_groups[attention->kv_group].window),
          "a draft head that guesses blocks needs full attention");
}

void check_draft_head(const Plan& plan, const Value& logits) {
  const auto& [first, own_logits, chain, block] = *plan.draft_head;
  const std::span<const Operation> operations = plan.operations;
  require(!plan.outputs.pooled && !plan.kv_groups.empty(), "only a decoder can have a draft head");
  require(
      first > 0 && first < std::ssize(operations) && !chain != !block && own_logits == logits,
      "a draft head needs operations, either a 'chain' or a 'block', and logits like the model's");
  const auto writes_logits = [&](const Operation& operation) {
    return operands_of(operation).outputs.front() == logits;
  };
  require(std::ranges::any_of(operations.first(first), writes_logits),
          "the model's logits must come before its draft head");
  for (const Operation& operation : operations.subspan(first))
    check_head_operation(plan, operation);
  if (block) {
    require(block->first_operation > first && block->first_operation < std::ssize(operations) &&
                block->size > 1 && block->size <= kMaxLayersOrHeads &&
                block->mask_token < plan.vocab_size,
            "a draft head's 'block' has no operations, or a wrong size or mask token");
    return;
  }
  const auto& [state, next_state] = *chain;
  check_placement(plan, {{next_state}, {state}});
  require(state.offset && state.rows == Rows::kTokens && next_state.rows == Rows::kOutputs &&
              state.dtype == next_state.dtype && state.width == next_state.width &&
              state.dtype == operands_of(operations.front()).outputs.front().dtype,
          "a draft head's 'next_state' must have the form of its 'state'");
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
  require(plan.image_width <= kMaxWidth, "'image_width' is too large");
  require(plan.outputs.pooled || plan.tower || !plan.kv_groups.empty(), "the plan has no KV group");
  if (plan.kv_groups.empty()) return;
  const CacheKind kind = plan.target == "tensorrt" ? CacheKind::kPagedKv : plan.kv_groups[0].kind;
  for (const KvGroup& group : plan.kv_groups) {
    require(group.kind == kind, "its KV groups must all be of the kind ", name_of(kind));
  }
}

void check_operation(const Plan& plan, const Operation& operation) {
  check_placement(plan, operands_of(operation));
  const PlanSizes sizes{plan.vocab_size,  plan.world_size,  plan.max_short_length, plan.kv_groups,
                        plan.state_bytes, plan.image_width, rows_per_output(plan)};
  std::visit([&](const auto& op) { op.check(sizes); }, operation.op);
}

void check_tensorrt_plan(const Plan& plan, const TensorRtEngine& engine) {
  check_range("logits_width", plan.logits_width, kMaxWidth);
  require(plan.logits_width >= plan.num_logits, "the logits are narrower than the vocabulary");
  check_range("num_heads", engine.num_heads, kMaxLayersOrHeads);
  require(engine.max_kv_blocks > 0, "'max_kv_blocks' must be at least 1");
}

void check_vision(const Plan& vision, const Plan& plan) {
  const Tower& tower = vision.tower.value();
  require(plan.rank == 0 && !vision.operations.empty(), "it must have operations, and be rank 0's");
  require(tower.token < plan.vocab_size, "its 'token' is outside the vocabulary");
  check_range("image_width", vision.image_width - tower.pixel_width, kMaxWidth);
  check_array("table", tower.table, DataType::kFloat32,
              tower.table_rows() * (vision.image_width - tower.pixel_width));
  for (const KvGroup& group : plan.kv_groups) {
    require(group.lookahead == 0 || group.lookahead >= tower.max_tokens,
            "an image has more tokens than a KV group's 'lookahead'");
  }
  for (const Operation& operation : vision.operations) {
    require(!std::holds_alternative<EmbeddingOp>(operation.op), "it has no tokens to embed");
    for (const Value& output : operands_of(operation).outputs) {
      require(output.offset.has_value(), "an output has no place in the arena");
    }
  }
  check_placement(vision, {.inputs = vision.features});
  std::int64_t width = 0;
  for (const Value& value : vision.features) {
    require(value.rows == Rows::kOutputs && value.dtype == DataType::kFloat32,
            "its features must be float32 output rows");
    width += value.width;
  }
  require(width > 0 && width == plan.image_width, "its features are not the 'image_width'");
}

void check_logits(const Plan& plan, const Value& logits) {
  if (plan.draft_head) check_draft_head(plan, logits);
  int outside_arena = 0;
  for_each_field<Value>(plan.operations, [&](const Value& value, FieldUse /*use*/) {
    outside_arena += value.offset ? 0 : 1;
  });
  // The model may go on past its logits, to make the state of its draft head.
  require(outside_arena == (plan.draft_head ? 2 : 1) && !logits.offset &&
              operands_of(plan.operations.back()).outputs.front() == logits,
          "the plan must end in its logits, and only they may be outside the arena");
  require(logits.rows == Rows::kOutputs && logits.dtype == DataType::kFloat32 &&
              (plan.outputs.pooled || logits.width >= plan.num_logits),
          "the logits must be float32 output rows, as wide as the vocabulary");
}

}  // namespace trtstack
