// The operations that treat each row alone. They take too little time to need tuned kernels.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>

#include "backends/cpu/operations.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {
namespace {

// Sums in independent lanes, so that the compiler can vectorize it without reordering anything.
template <class Term>
float mean_of(const float* x, int count, const Term& term) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> sums{};
  const float* const end = x + count;
  for (; end - x >= kLanes; x += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(x[lane]);
  }
  for (; x != end; ++x) sums[0] += term(*x);
  return std::accumulate(sums.begin(), sums.end(), 0.0F) / static_cast<float>(count);
}

void normalize_row(const NormOp& op, int row, const Context& context) {
  const int width = op.input.width;
  const float* x = context.row_of(op.input, row);
  float* output = context.row_of(op.output, row);
  if (op.residual) {
    float* sum = op.sum ? context.row_of(*op.sum, row) : output;
    std::transform(x, x + width, context.row_of(*op.residual, row), sum, std::plus());
    x = sum;
  }
  const float mean =
      op.kind == NormKind::kLayer ? mean_of(x, width, [](float value) { return value; }) : 0;
  const float variance =
      mean_of(x, width, [mean](float value) { return (value - mean) * (value - mean); });
  const float inverse = 1 / std::sqrt(variance + op.epsilon);
  const auto* scale = context.memory->address<float>(op.scale);
  for (int i = 0; i < width; ++i) output[i] = (x[i] - mean) * inverse * scale[i];
  if (const auto* bias = context.memory->address<float>(op.bias)) {
    for (int i = 0; i < width; ++i) output[i] += bias[i];
  }
}

}  // namespace

Kernel bind_embedding(const EmbeddingOp& op, Context& context) {
  const PackedMatrix table(op.table, *context.memory);
  std::optional<PackedMatrix> position_table;
  if (op.position_table) position_table.emplace(*op.position_table, *context.memory);
  return [table, position_table, output = op.output, &context] {
    const Step& step = context.step;
    context.for_rows(step.num_rows(output), output.width, [&](int row) {
      float* embedding = context.row_of(output, row);
      std::fill_n(embedding, output.width, 0.0F);
      table.add_row(step.tokens[row], embedding);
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
