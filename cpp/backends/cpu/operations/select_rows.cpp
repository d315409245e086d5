#include <algorithm>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const SelectRowsOp& op, Context& context) {
  return [op, &context] {
    context.for_rows(context.step.num_rows(op.output), op.output.width, [&](int row) {
      std::copy_n(context.row_of(op.input, context.step.batch->output_rows[row]), op.output.width,
                  context.row_of(op.output, row));
    });
  };
}

}  // namespace trtstack::cpu
