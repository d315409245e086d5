#include "runtime/engine/plan_check.h"

#include <algorithm>
#include <stdexcept>

#include "support/message.h"

namespace trtstack {
namespace {

// Far above any real model, and low enough that no product of sizes overflows.
constexpr std::int32_t kMaxWidth = 1U << 24U;
constexpr std::int32_t kMaxLayersOrHeads = 1U << 12U;
constexpr std::size_t kMaxArenaBytesPerRow = std::size_t{1} << 28U;

template <class... Parts>
void require(bool holds, const Parts&... fault) {
  if (!holds) throw std::runtime_error(message(fault...));
}

void check_range(std::string_view name, std::int32_t number, std::int32_t most) {
  require(number >= 1 && number <= most, "'", name, "' is ", number, ", not from 1 to ", most);
}

void check_array(std::string_view name, const std::optional<Constant>& array, DataType dtype,
                 std::size_t count) {
  require(!array || (array->dtype == dtype && array->size == bytes_of(dtype, count)), "'", name,
          "' must hold ", count, " ", name_of(dtype), " values");
}

void check_weight(const Weight& weight) {
  check_range("rows", weight.rows, kMaxWidth);
  check_range("columns", weight.columns, kMaxWidth);
  require(weight.group_size > 0 && weight.columns % weight.group_size == 0, "groups of ",
          weight.group_size, " do not divide ", weight.columns, " columns");
  check_array("permutation", weight.permutation, DataType::kInt32, weight.columns);
  check_array("pre_quant_scale", weight.pre_quant_scale, DataType::kFloat32, weight.columns);
  const bool is_static = weight.activations == ActivationFormat::kFloat8Static ||
                         weight.activations == ActivationFormat::kInt8Static;
  require(is_static ? weight.activation_scale > 0.0F : !weight.activation_scale,
          "static activations, and no others, need a positive 'activation_scale'");
}

void check_shape(std::string_view name, const std::optional<Value>& value, Rows rows,
                 std::int32_t width) {
  if (!value) return;
  require(value->rows == rows, "'", name, "' has the wrong kind of rows");
  require(value->width == width, "'", name, "' is ", value->width, " wide, not ", width);
}

void check_table(const Weight& table) {
  check_weight(table);
  require(!table.zero_points && !table.permutation && !table.pre_quant_scale,
          "a table cannot have zero points, a permutation or a pre-quantization scale");
}

void check_shapes(const Plan& plan, const EmbeddingOp& op) {
  check_table(op.table);
  require(plan.world_size > 1 || (op.first_token == 0 && op.table.rows >= plan.vocab_size),
          "the table is smaller than the vocabulary");
  require(op.first_token < plan.vocab_size, "the table starts past the vocabulary");
  check_shape("output", op.output, Rows::kTokens, op.table.columns);
  if (!op.position_table) return;
  check_table(*op.position_table);
  check_shape("output", op.output, Rows::kTokens, op.position_table->columns);
}

void check_shapes(const Plan& /*plan*/, const NormOp& op) {
  require(op.epsilon >= 0, "'epsilon' is negative");
  require(op.residual || !op.sum, "there is a 'sum' but no 'residual'");
  check_array("scale", op.scale, DataType::kFloat32, op.input.width);
  check_array("bias", op.bias, DataType::kFloat32, op.input.width);
  check_shape("residual", op.residual, op.input.rows, op.input.width);
  check_shape("output", op.output, op.input.rows, op.input.width);
  check_shape("sum", op.sum, op.input.rows, op.input.width);
}

void check_shapes(const Plan& /*plan*/, const LinearOp& op) {
  check_weight(op.weight);
  require(!op.gated || op.weight.rows % 2 == 0, "a gated weight has an odd number of rows");
  require(!op.soft_cap || (*op.soft_cap > 0 && !op.output.offset),
          "only the logits have a 'soft_cap', and it is positive");
  check_array("bias", op.bias, DataType::kFloat32, op.weight.rows);
  check_shape("input", op.input, op.input.rows, op.weight.columns);
  check_shape("output", op.output, op.input.rows, op.weight.rows / (op.gated ? 2 : 1));
}

void check_shapes(const Plan& plan, const AttentionOp& op) {
  require(op.kv_group < std::ssize(plan.kv_groups), "there is no KV group ", op.kv_group);
  const KvGroup& group = plan.kv_groups[op.kv_group];
  require(op.kv_layer < group.num_layers, "its KV group has no layer ", op.kv_layer);
  check_range("num_heads", op.num_heads, kMaxLayersOrHeads);
  require(op.num_heads % group.num_kv_heads == 0, op.num_heads, " heads cannot share ",
          group.num_kv_heads, " KV heads");
  require(op.scale > 0 && op.k_scale > 0 && op.v_scale > 0, "its scales must be positive");
  check_shape("qkv", op.qkv, Rows::kTokens,
              (op.num_heads + 2 * group.num_kv_heads) * group.head_size);
  check_shape("output", op.output, Rows::kTokens, op.num_heads * group.head_size);
  require(!op.soft_cap || *op.soft_cap > 0, "'soft_cap' must be positive");
  if (op.qk_norm) {
    require(op.qk_norm->epsilon >= 0, "'epsilon' is negative");
    check_array("q_scale", op.qk_norm->q_scale, DataType::kFloat32, group.head_size);
    check_array("k_scale", op.qk_norm->k_scale, DataType::kFloat32, group.head_size);
  }
  if (!op.rope) return;
  const Constant& frequencies = op.rope->inverse_frequencies;
  const std::size_t count = frequencies.size / sizeof(float);
  check_array("inverse_frequencies", frequencies, DataType::kFloat32, count);
  const std::optional<Constant>& long_frequencies = op.rope->long_inverse_frequencies;
  check_array("long_inverse_frequencies", long_frequencies, DataType::kFloat32, count);
  require(!long_frequencies || plan.max_short_length,
          "'long_inverse_frequencies' needs the plan's 'max_short_length'");
  require(count > 0 && 2 * count <= static_cast<std::size_t>(group.head_size), count,
          " RoPE frequencies do not suit heads of ", group.head_size);
}

void check_shapes(const Plan& /*plan*/, const SelectRowsOp& op) {
  check_shape("input", op.input, Rows::kTokens, op.output.width);
  check_shape("output", op.output, Rows::kOutputs, op.input.width);
}

void check_like(const Weight& weight, const Weight& first) {
  check_weight(weight);
  require(weight.rows == first.rows && weight.columns == first.columns &&
              weight.element == first.element && weight.group_size == first.group_size &&
              weight.layout == first.layout && weight.activations == first.activations,
          "'", weight.name, "' differs in shape or format from '", first.name, "'");
}

void check_shapes(const Plan& /*plan*/, const ExpertsOp& op) {
  check_range("num_experts", op.num_experts, kMaxLayersOrHeads);
  check_range("top_k", op.top_k, op.num_experts);
  require(!op.experts.empty() && op.first_expert + std::ssize(op.experts) <= op.num_experts,
          "its experts are not among the ", op.num_experts, " of the layer");
  const Expert& first = op.experts.front();
  for (const Expert& expert : op.experts) {
    check_like(expert.gate_up, first.gate_up);
    check_like(expert.down, first.down);
  }
  require(first.gate_up.rows == 2 * first.down.columns, "an expert's two matrices do not match");
  require(op.router_logits.rows == op.input.rows && op.router_logits.width >= op.num_experts,
          "'router_logits' must have a column for each expert, and the rows of 'input'");
  check_shape("input", op.input, op.input.rows, first.gate_up.columns);
  check_shape("output", op.output, op.input.rows, first.down.rows);
}

void check_shapes(const Plan& plan, const AllReduceOp& op) {
  require(plan.world_size > 1, "an engine of one rank has nothing to sum");
  check_shape("output", op.output, op.input.rows, op.input.width);
}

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
  require(!plan.kv_groups.empty(), "the plan has no KV group");
  for (const KvGroup& group : plan.kv_groups) {
    check_range("num_layers", group.num_layers, kMaxLayersOrHeads);
    check_range("num_kv_heads", group.num_kv_heads, kMaxLayersOrHeads);
    check_range("head_size", group.head_size, kMaxLayersOrHeads);
    require(group.window != 0, "an attention window is empty");
  }
}

void check_operation(const Plan& plan, const Operation& operation) {
  check_placement(plan, operands_of(operation));
  std::visit([&](const auto& op) { check_shapes(plan, op); }, operation.op);
}

void check_tensorrt_plan(const Plan& plan, const TensorRtEngine& engine) {
  check_range("logits_width", plan.logits_width, kMaxWidth);
  require(plan.logits_width >= plan.num_logits, "the logits are narrower than the vocabulary");
  check_range("num_heads", engine.num_heads, kMaxLayersOrHeads);
  require(engine.max_kv_blocks > 0, "'max_kv_blocks' must be at least 1");
}

const Value& checked_logits(const Plan& plan) {
  std::ptrdiff_t outside_arena = 0;
  for (const Operation& operation : plan.operations) {
    outside_arena += std::ranges::count_if(operands_of(operation).outputs,
                                           [](const Value& value) { return !value.offset; });
  }
  const auto* head =
      plan.operations.empty() ? nullptr : std::get_if<LinearOp>(&plan.operations.back().op);
  require(head != nullptr && !head->output.offset && outside_arena == 1,
          "the plan must end in a linear layer, and only its output may be outside the arena");
  const Value& logits = head->output;
  require(logits.rows == Rows::kOutputs && logits.dtype == DataType::kFloat32 &&
              logits.width >= plan.num_logits,
          "the logits must be float32 output rows, as wide as the vocabulary");
  return logits;
}

}  // namespace trtstack
