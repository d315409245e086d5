#include "encoder/pool.h"

#include "backends/cuda/context.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const PoolOp& op, Context& context) {
  Pool pool{.type = context.type,
            .float32_input = op.input.dtype == DataType::kFloat32,
            .takes_maximum = op.rule == PoolRule::kMax,
            .width = op.output.width,
            .input_width = op.input.width,
            .input = context.memory.address(op.input),
            .output = context.memory.address<float>(op.output)};
  return [pool, &op, &step = context.step]() mutable {
    pool.rows = step.num_outputs;
    pool.slices = step.slices;
    pool.first_rows = op.rule ? step.output_rows : nullptr;
    launch_pool(pool, step.stream);
  };
}

}  // namespace trtstack::cuda
