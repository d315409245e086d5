#include "latent_attention/latent_attention.h"

#include "backends/cuda/operations/latent_cache.h"

namespace trtstack::cuda {

template <>
Kernel bind_operation(const LatentAttentionOp& op, Context& context) {
  require(has_latent_attention(op.head_size(), op.value_size()),
          "the cuda target has no latent attention for rows of ", op.head_size(),
          " with values of ", op.value_size());
  const MemoryMap& memory = context.memory;
  const PositionScale growth = op.position_scale.value_or(PositionScale{});
  LatentAttentionArguments arguments{
      .num_heads = op.num_heads,
      .value_size = op.value_size(),
      .scale = op.scale,
      .position_beta = growth.beta,
      .position_period = growth.period,
      .rope = rope_of(op.rope, context),
      .sinks = memory.address<float>(op.sinks),
      .selection = memory.address<std::int32_t>(op.selection),
      .top_k = op.selection ? op.selection->width : 0,
      .queries = memory.address(op.queries),
      .output = memory.address(op.output),
      .workspace = reinterpret_cast<float*>(context.attention_workspace.get())};
  const Kernel write = bind_latent_write(op.rows, op.rope, context);
  const Kernel compress =
      op.compressed ? bind_latent_write(*op.compressed, op.rope, context) : nullptr;
  return [arguments, write, compress, &op, &context,
          in_head = draft_attention_of(context.plan, context.index)]() mutable {
    write();
    arguments.rows = cache_of(op.rows.cache, context);
    if (op.compressed) {
      compress();
      arguments.compressed = cache_of(op.compressed->cache, context);
    }
    if (only_writes(in_head, context.step.num_outputs)) return;
    launch_latent_attention(latent_step(context), arguments, context.step.stream);
  };
}

}  // namespace trtstack::cuda
