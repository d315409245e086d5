// The operations that treat each row alone.
#include <algorithm>
#include <functional>
#include <optional>

#include "backends/cpu/operations.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {
namespace {

void normalize_row(const NormOp& op, int row, const Context& context) {
  const int width = op.input.width;
  const float* x = context.row_of(op.input, row);
  float* output = context.row_of(op.output, row);
  if (op.residual) {
    float* sum = op.sum ? context.row_of(*op.sum, row) : output;
    std::transform(x, x + width, context.row_of(*op.residual, row), sum, std::plus());
    x = sum;
  }
  context.kernels.normalize(op.kind, x, width, op.epsilon, context.memory->address<float>(op.scale),
                            output);
  if (const auto* bias = context.memory->address<float>(op.bias)) {
    for (int i = 0; i < width; ++i) output[i] += bias[i];
  }
}

}  // namespace

Kernel bind_embedding(const EmbeddingOp& op, Context& context) {
  const PackedMatrix table(op.table, *context.memory);
  std::optional<PackedMatrix> position_table;
  if (op.position_table) position_table.emplace(*op.position_table, *context.memory);
  return [table, position_table, first_token = op.first_token, scale = op.scale, output = op.output,
          &context] {
    const Step& step = context.step;
    context.for_rows(step.num_rows(output), output.width, [&](int row) {
      float* embedding = context.row_of(output, row);
      std::fill_n(embedding, output.width, 0.0F);
      const int index = step.tokens[row] - first_token;
      if (index >= 0 && index < table.rows) table.add_row(index, embedding);
      for (int i = 0; i < output.width; ++i) embedding[i] *= scale;
      if (position_table) position_table->add_row(step.positions[row], embedding);
    });
  };
}

Kernel bind_norm(const NormOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.input), op.input.width,
                     [&](int row) { normalize_row(op, row, context); });
  };
}

Kernel bind_select_rows(const SelectRowsOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.output), op.output.width, [&](int row) {
      std::copy_n(context.row_of(op.input, context.step.batch->output_rows[row]), op.output.width,
                  context.row_of(op.output, row));
    });
  };
}

}  // namespace trtstack::cpu
