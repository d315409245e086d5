#include <algorithm>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const ColumnsOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.output), op.output.width, [&](int row) {
      float* output = context.row_of(op.output, row);
      std::fill_n(output, op.output.width, 0.0F);
      for (const auto& [input, first, width, place] : op.pieces) {
        std::copy_n(context.row_of(input, row) + first, width, output + place);
      }
    });
  };
}

}  // namespace trtstack::cpu
