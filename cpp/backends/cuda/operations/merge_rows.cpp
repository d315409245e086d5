#include "backends/cuda/context.h"
#include "images/images.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const MergeRowsOp& op, Context& context) {
  require(op.input.width % 8 == 0, "its width must be a multiple of 8");
  return [&op, &context] {
    // Rows that go side by side already lie so, and are copied as the mean of one wide row.
    launch_mean_rows(
        {context.type, context.step.num_outputs, op.output.width, op.averages ? op.count : 1,
         context.memory.address(op.input), context.memory.address(op.output)},
        context.step.stream);
  };
}

}  // namespace trtstack::cuda
