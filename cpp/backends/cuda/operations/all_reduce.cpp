#include "collective/all_reduce.h"

#include "backends/cuda/context.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const AllReduceOp& op, Context& context) {
  return [&context, &op] {
    const std::size_t rows = context.step.count(op.input.rows);
    launch_all_reduce(context.type, context.memory.address(op.input),
                      context.memory.address(op.output), rows * op.input.width,
                      context.step.stream);
  };
}

}  // namespace trtstack::cuda
