#include "backends/cuda/context.h"
#include "speculation/speculation.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const SpreadLogitsOp& op, Context& context) {
  require(op.input.dtype != DataType::kFloat32, "its input must have 16 bits");
  SpreadArguments arguments{.type = context.type,
                            .input_width = op.input.width,
                            .width = op.output.width,
                            .absent = op.absent,
                            .columns = context.memory.address<float>(op.columns),
                            .input = context.memory.address(op.input),
                            .output = context.memory.address<float>(op.output)};
  return [arguments, rows = op.output.rows, &step = context.step]() mutable {
    arguments.rows = step.count(rows);
    launch_spread_logits(arguments, step.stream);
  };
}

}  // namespace trtstack::cuda
