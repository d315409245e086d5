#include "encoder/encoder_attention.h"

#include "backends/cuda/context.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const EncoderAttentionOp& op, Context& context) {
  require(!op.in_int16, "'in_int16' is for the cpu target");
  EncoderAttention attention{.type = context.type,
                             .num_heads = op.num_heads,
                             .head_size = op.head_size(),
                             .scale = op.scale,
                             .qkv = context.memory.address(op.qkv),
                             .output = context.memory.address(op.output)};
  return [attention, &step = context.step]() mutable {
    attention.rows = step.num_tokens;
    attention.slices = step.slices;
    launch_encoder_attention(attention, step.stream);
  };
}

}  // namespace trtstack::cuda
