#include "recurrent/gate.h"

#include "backends/cuda/context.h"
#include "backends/cuda/weights.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const GateOp& op, Context& context) {
  const MemoryMap& memory = context.memory;
  const GateNorm norm = op.norm.value_or(GateNorm{});
  require(op.input.width % 8 == 0 && norm.size % 8 == 0,
          "its width, and its norm's, must be multiples of 8");
  GateArguments arguments{.type = context.type,
                          .width = op.input.width,
                          .activation = function_of(op.activation),
                          .norm_scale = op.norm ? memory.address<float>(norm.scale) : nullptr,
                          .norm_size = norm.size,
                          .epsilon = norm.epsilon,
                          .norm_follows_gate = norm.follows_gate,
                          .scalar_stride = op.is_scalar ? op.gate.width : 0,
                          .input = memory.address(op.input),
                          .gate = memory.address(op.gate),
                          .output = memory.address(op.output)};
  return [arguments, kind = op.input.rows, &step = context.step]() mutable {
    arguments.rows = step.count(kind);
    launch_gate(arguments, step.stream);
  };
}

}  // namespace trtstack::cuda
