#include "backends/cuda/context.h"
#include "batch_ops/batch_ops.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const SelectRowsOp& op, Context& context) {
  return [&context, &op] {
    launch_select_rows(context.memory.address(op.output), context.memory.address(op.input),
                       context.step.output_rows, context.step.num_outputs, op.input.width,
                       context.step.stream);
  };
}

}  // namespace trtstack::cuda
