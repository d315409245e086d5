#include "backends/cuda/context.h"
#include "images/images.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const ClipOp& op, Context& context) {
  require(op.input.width % 8 == 0, "its width must be a multiple of 8");
  return [&op, &context] {
    launch_clip({context.type, context.step.count(op.input.rows), op.input.width, op.lowest,
                 op.highest, context.memory.address(op.input), context.memory.address(op.output)},
                context.step.stream);
  };
}

}  // namespace trtstack::cuda
