#include <algorithm>
#include <utility>
#include <vector>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const SpreadLogitsOp& op, Context& context) {
  std::vector<std::pair<int, int>> moves;  // to, from
  const auto* columns = context.memory->address<float>(op.columns);
  for (int token = 0; token < op.output.width; ++token) {
    if (columns[token] >= 1 && columns[token] <= static_cast<float>(op.input.width)) {
      moves.emplace_back(token, static_cast<int>(columns[token]) - 1);
    }
  }
  return [op, moves, &context] {
    context.for_rows(context.step.num_rows(op.output), op.output.width, [&](int row) {
      const float* input = context.row_of(op.input, row);
      float* output = context.row_of(op.output, row);
      std::fill_n(output, op.output.width, op.absent);
      for (const auto& [to, from] : moves) output[to] = input[from];
    });
  };
}

}  // namespace trtstack::cpu
