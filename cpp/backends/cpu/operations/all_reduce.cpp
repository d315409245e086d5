#include "backends/cpu/context.h"

namespace trtstack::cpu {

template <>
Kernel bind_operation(const AllReduceOp& op, Context& context) {
  return [op, &context] {
    const std::size_t rows = context.step.num_rows(op.input);
    context.collective->all_reduce(op.input.dtype, context.row_of(op.input, 0),
                                   context.row_of(op.output, 0), rows * op.input.width, nullptr);
  };
}

}  // namespace trtstack::cpu
