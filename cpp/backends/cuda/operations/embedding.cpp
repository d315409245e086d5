#include "embedding/embedding.h"

#include "backends/cuda/context.h"
#include "backends/cuda/weights.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const EmbeddingOp& op, Context& context) {
  const DataType half = data_type_of(context.type);
  check_weight(op.table, context.type);
  if (op.position_table) check_weight(*op.position_table, context.type);
  const bool is_fp8 = narrow_format_of(op.table) == WeightFormat::kE4m3;
  require((op.table.element == half || op.table.element == DataType::kInt8 || is_fp8) &&
              (!op.position_table || op.position_table->element == half),
          "an embedding must be 16-bit, int8 or FP8, and its positions 16-bit");
  EmbeddingArguments arguments{
      .type = context.type,
      .width = op.output.width,
      .table = context.memory.address(op.table.data),
      .table_scales = context.memory.address<float>(op.table.scales),
      .position_table =
          op.position_table ? context.memory.address(op.position_table->data) : nullptr,
      .output = context.memory.address(op.output),
      .first_token = op.first_token,
      .table_rows = op.table.rows,
      .scale = op.scale,
      .fp8_table = is_fp8,
      .second_text_bit = op.second_text_bias ? EmbeddingOp::kSecondText : 0,
      .second_text_bias = context.memory.address<float>(op.second_text_bias)};
  AdapterProduct adapted{.n = op.output.width,
                         .k = op.table.rows,
                         .operation = static_cast<int>(context.index),
                         .first_token = op.first_token,
                         .scale = op.scale,
                         .output = arguments.output};
  return [arguments, adapted, &context, &step = context.step]() mutable {
    arguments.rows = step.num_tokens;
    arguments.tokens = adapted.tokens = step.tokens;
    arguments.positions = step.positions;
    launch_embedding(arguments, step.stream);
    if (step.has_adapters()) launch_adapters(context.for_step(adapted, Rows::kTokens), step.stream);
  };
}

}  // namespace trtstack::cuda
