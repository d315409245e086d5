#include <algorithm>
#include <cmath>
#include <functional>

#include "backends/cpu/context.h"

namespace trtstack::cpu {
namespace {

void pool_text(const PoolOp& op, int index, const Context& context) {
  const int width = op.output.width;
  const int first = op.rule ? context.step.batch->output_rows[index] : index;
  float* y = context.row_of(op.output, index);
  std::copy_n(context.row_of(op.input, first), width, y);
  if (!op.rule) return;
  const SequenceSlice& slice = *context.step.slices[first];
  const int end = slice.first_token + slice.num_tokens;
  const auto combine = [&](auto function) {
    for (int row = first + 1; row < end; ++row) {
      std::transform(y, y + width, context.row_of(op.input, row), y, function);
    }
  };
  if (op.rule == PoolRule::kMax) {
    return combine([](float a, float b) { return a > b || std::isnan(a) ? a : b; });
  }
  combine(std::plus());
  for (int i = 0; i < width; ++i) y[i] /= static_cast<float>(end - first);
}

}  // namespace

template <>
Kernel bind_operation(const PoolOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.output), op.output.width,
                     [&](int index) { pool_text(op, index, context); });
  };
}

}  // namespace trtstack::cpu
