#include "backends/cuda/operations/attention.h"

#include <tuple>

#include "batch_ops/batch_ops.h"
#include "elementwise/elementwise.h"
#include "images/images.h"
#include "norm/qk_norm.h"

namespace trtstack::cuda {
namespace {

void launch_axis_rope(const Rope& rope, float* table, const Context& context) {
  static_assert(AxisRopeArguments::kMaxPairs == kMaxAxisPairs);
  AxisRopeArguments arguments{context.step.num_tokens,
                              rope.num_pairs(),
                              rope.magnitude,
                              context.step.rope_positions,
                              context.memory.address<float>(rope.inverse_frequencies),
                              table};
  for (unsigned pair = 0; const std::int32_t axis : rope.axes) arguments.set_axis(pair++, axis);
  launch_axis_rope_table(arguments, context.step.stream);
}

void launch_rope(const Rope& rope, float* table, const Context& context) {
  if (!rope.axes.empty()) return launch_axis_rope(rope, table, context);
  const auto fill = [&](float* rows, const Constant& frequencies) {
    launch_rope_table(rows, context.step.positions, context.step.num_tokens,
                      context.memory.address<float>(frequencies), rope.num_pairs(), rope.magnitude,
                      context.step.stream);
  };
  if (!rope.long_inverse_frequencies) return fill(table, rope.inverse_frequencies);
  const int width = 2 * rope.num_pairs();
  const std::ptrdiff_t size = std::ptrdiff_t{context.step.num_tokens} * width;
  fill(table + size, rope.inverse_frequencies);
  fill(table + 2 * size, *rope.long_inverse_frequencies);
  // It moves bits, so a float passes as two of its 16-bit elements.
  launch_select_rows(table, table + size, context.step.rope_rows, context.step.num_tokens,
                     2 * width, context.step.stream);
}

// Null without a QK norm. It works in place, as nothing but attention reads qkv.
Kernel bind_qk_norm(const AttentionOp& op, const Context& context) {
  if (!op.qk_norm) return nullptr;
  const KvGroup& group = context.plan.kv_groups[op.kv_group];
  QkNormArguments arguments{.type = context.type,
                            .num_heads = op.num_heads,
                            .num_kv_heads = op.shares_kv ? 0 : group.num_kv_heads,
                            .head_size = group.head_size,
                            .epsilon = op.qk_norm->epsilon,
                            .q_scale = context.memory.address<float>(op.qk_norm->q_scale),
                            .k_scale = context.memory.address<float>(op.qk_norm->k_scale),
                            .input = context.memory.address(op.qkv),
                            .output = context.memory.address(op.qkv)};
  return [arguments, normalizes_v = op.qk_norm->normalizes_v, &step = context.step]() mutable {
    arguments.rows = step.num_tokens;
    launch_qk_norm(arguments, step.stream, normalizes_v);
  };
}

// Null without a position scale. It too works in place.
Kernel bind_query_scale(const AttentionOp& op, const Context& context) {
  if (!op.position_scale) return nullptr;
  ElementwiseArguments arguments{.type = context.type,
                                 .width = op.output.width,
                                 .stride = op.qkv.width,
                                 .input = context.memory.address(op.qkv),
                                 .output = context.memory.address(op.qkv),
                                 .beta = op.position_scale->beta,
                                 .period = op.position_scale->period,
                                 .position_offset = op.position_scale->offset};
  return [arguments, &step = context.step]() mutable {
    arguments.rows = step.num_tokens;
    arguments.positions = step.positions;
    launch_elementwise(arguments, step.stream);
  };
}

// Single tokens that have no append item of their own are written by the decode kernel.
AttentionStep only_writing(const AttentionStep& step) {
  return {.work_list_words = step.work_list_words,
          .num_decodes = step.num_decodes == step.num_append_items ? 0 : step.num_decodes,
          .num_append_items = step.num_append_items + step.num_prefill_items};
}

}  // namespace

std::pair<const float*, Kernel> bind_rope(const Rope& rope, Context& context) {
  DeviceBuffer& buffer = context.rope_tables[rope];
  // A draft head's passes have rows of their own.
  const bool is_filled =
      buffer && draft_attention_of(context.plan, context.index) == DraftAttention::kNotOfHead;
  if (is_filled) return {reinterpret_cast<const float*>(buffer.get()), nullptr};
  if (!buffer)
    buffer =
        context.allocator.device(context.memory.arena_rows * rope_table_bytes(rope), kWorkspace);
  auto* table = reinterpret_cast<float*>(buffer.get());
  return {table, [&context, &rope, table] { launch_rope(rope, table, context); }};
}

template <>
Kernel bind_operation(const AttentionOp& op, Context& context) {
  AttentionArguments arguments{.qkv = context.memory.address(op.qkv),
                               .qkv_stride = op.qkv.width,
                               .output = context.memory.address(op.output),
                               .output_stride = op.output.width,
                               .scale = op.scale,
                               .k_scale = op.k_scale,
                               .v_scale = op.v_scale,
                               .workspace = context.attention_workspace.get(),
                               .soft_cap = op.soft_cap.value_or(0),
                               .sinks = context.memory.address<float>(op.sinks),
                               .shares_kv = op.shares_kv};
  Kernel fill_rope_table;
  if (op.rope) {
    std::tie(arguments.rope_table, fill_rope_table) = bind_rope(*op.rope, context);
    arguments.rope_pairs = op.rope->num_pairs();
  }
  return [&context, &op, arguments, fill_rope_table, normalize_qk = bind_qk_norm(op, context),
          scale_queries = bind_query_scale(op, context),
          in_head = draft_attention_of(context.plan, context.index)]() mutable {
    const PagedAttention& attention = context.attention[op.kv_group];
    const KvPool& pool = context.memory.kv_pools[op.kv_group];
    const GroupStep& group = context.step.groups[op.kv_group];
    arguments.cache = pool.data + attention.block_bytes() * (pool.num_blocks + 1) * op.kv_layer;
    arguments.work_list = group.work_list;
    arguments.block_tables = context.step.block_tables;
    if (fill_rope_table) fill_rope_table();
    if (normalize_qk) normalize_qk();
    if (scale_queries) scale_queries();
    const bool writes_alone = only_writes(in_head, context.step.num_outputs);
    attention.launch(writes_alone ? only_writing(group.attention) : group.attention, arguments,
                     context.step.stream);
  };
}

}  // namespace trtstack::cuda
