#include <algorithm>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const ClipOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.input), op.input.width, [&](int row) {
      const float* input = context.row_of(op.input, row);
      std::transform(input, input + op.input.width, context.row_of(op.output, row),
                     [&](float x) { return std::clamp(x, op.lowest, op.highest); });
    });
  };
}

}  // namespace trtstack::cpu
