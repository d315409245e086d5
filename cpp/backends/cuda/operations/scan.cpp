#include "recurrent/scan.h"

#include "backends/cuda/context.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const ScanOp& op, Context& context) {
  require(op.key_size == kScanKeySize, "its 'key_size' must be ", kScanKeySize);
  const MemoryMap& memory = context.memory;
  ScanArguments arguments{.type = context.type,
                          .is_delta = op.rule == ScanRule::kGatedDelta,
                          .num_groups = op.num_groups,
                          .num_heads = op.num_heads,
                          .value_size = op.value_size(),
                          .norm_epsilon = ScanOp::kNormEpsilon,
                          .least_step = op.least_step,
                          .log_decay = memory.address<float>(op.log_decay),
                          .step_bias = memory.address<float>(op.step_bias),
                          .skip = memory.address<float>(op.skip),
                          .qkv = memory.address(op.qkv),
                          .rates = memory.address<float>(op.rates) +
                                   std::ptrdiff_t{op.first_head} * op.rates_per_head(),
                          .rate_stride = op.rates.width,
                          .output = memory.address(op.output)};
  return [arguments, &op, &context]() mutable {
    arguments.state = context.state_part(op.state_offset);
    arguments.step = context.step.states;
    launch_scan(arguments, context.step.stream);
  };
}

}  // namespace trtstack::cuda
