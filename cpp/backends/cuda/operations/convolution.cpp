#include "recurrent/convolution.h"

#include "backends/cuda/context.h"
#include "backends/cuda/weights.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const ConvolutionOp& op, Context& context) {
  static_assert(ConvolutionOp::kTaps == ConvolutionArguments::kTaps);
  const MemoryMap& memory = context.memory;
  ConvolutionArguments arguments{.type = context.type,
                                 .width = op.input.width,
                                 .activation = function_of(op.activation),
                                 .bias = memory.address<float>(op.bias),
                                 .input = memory.address(op.input),
                                 .output = memory.address(op.output)};
  for (int j = 0; j < ConvolutionOp::kTaps; ++j)
    arguments.taps[j] = memory.address<float>(op.taps[j]);
  return [arguments, &op, &context]() mutable {
    arguments.state = context.state_part(op.state_offset);
    arguments.step = context.step.states;
    launch_convolution(arguments, context.step.stream);
  };
}

}  // namespace trtstack::cuda
