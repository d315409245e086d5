#include "backends/cuda/context.h"
#include "images/images.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const ImageInputOp& op, Context& context) {
  require(op.output.width % 8 == 0 && op.first % 8 == 0 && context.plan.image_width % 8 == 0,
          "its columns must come in multiples of 8");
  return [&op, &context] {
    const DeviceStep& step = context.step;
    launch_image_input(
        {context.type, step.num_tokens, op.output.width, op.adds, step.image_features + op.first,
         step.image_places, context.memory.address(op.input), context.memory.address(op.output)},
        step.stream);
  };
}

}  // namespace trtstack::cuda
