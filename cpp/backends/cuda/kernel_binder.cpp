#include "backends/cuda/kernel_binder.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

#include "backends/cuda/attention_config.h"
#include "backends/cuda/fp4_product.h"
#include "backends/cuda/handles.h"
#include "backends/cuda/operations/attention.h"
#include "backends/cuda/operations/experts.h"
#include "backends/cuda/operations/latent_cache.h"
#include "backends/cuda/operations/linear.h"
#include "backends/cuda/weights.h"
#include "block_fp8_gemm/block_fp8_gemm.h"
#include "common/device_properties.h"
#include "support/message.h"

namespace trtstack::cuda {
namespace {

HalfType half_type_of(const Plan& plan) {
  HalfType type = HalfType::kFloat16;
  for_each_field<Value>(plan.operations.front(), [&](const Value& value, FieldUse /*use*/) {
    if (value.dtype == DataType::kBFloat16) type = HalfType::kBFloat16;
  });
  return type;
}

int num_heads_of(const Plan& plan, std::int32_t group) {
  int heads = 0;
  for (const Operation& operation : plan.operations) {
    const auto* op = std::get_if<AttentionOp>(&operation.op);
    if (op == nullptr || op->kv_group != group) continue;
    require(heads == 0 || heads == op->num_heads,
            "the layers of a KV group differ in their number of heads");
    heads = op->num_heads;
  }
  return heads;
}

bool has_sharing_layers(const Plan& plan, std::int32_t group) {
  return std::ranges::any_of(plan.operations, [group](const Operation& operation) {
    const auto* op = std::get_if<AttentionOp>(&operation.op);
    return op != nullptr && op->kv_group == group && op->shares_kv;
  });
}

// The workspaces that all layers share, in bytes for one row.
struct SharedWorkspaces {
  std::size_t transformed = 0;
  std::size_t product = 0;
  std::size_t fp8_values = 0;
  std::size_t fp8_scales = sizeof(float);
  std::size_t experts = 0;

  std::size_t total() const { return transformed + product + fp8_values + fp8_scales + experts; }
};

SharedWorkspaces shared_workspaces_of(const Plan& plan, int sm) {
  const DataType half = data_type_of(half_type_of(plan));
  const auto widen = [](std::size_t& bytes, std::size_t needed) {
    bytes = std::max(bytes, needed);
  };
  SharedWorkspaces row;
  for (const Operation& operation : plan.operations) {
    if (const auto* op = std::get_if<LinearOp>(&operation.op)) {
      if (transforms_input(*op)) widen(row.transformed, bytes_of(half, op->input.width));
      if (has_activation(*op)) widen(row.product, bytes_of(half, op->weight.rows));
      if (takes_fp8_input(*op, sm) || takes_fp4_input(*op, sm)) {
        widen(row.fp8_values, op->input.width);
      }
      if (takes_block_fp8_input(op->weight, sm)) {
        widen(row.fp8_values, block_fp8_workspace_bytes(op->input.width, 1));
      }
    } else if (const auto* mixture = std::get_if<ExpertsOp>(&operation.op)) {
      widen(row.experts, workspace_bytes_per_row(*mixture, sm));
    }
  }
  return row;
}

void set_up_attention(Context& context, const StepLimits& limits) {
  context.limits = limits;
  std::size_t workspace_bytes = latent_workspace_bytes(context);
  for (const KvGroup& group : context.plan.kv_groups) {
    require(group.dtype == DataType::kFloat8E4M3 || group.dtype == data_type_of(context.type), "a ",
            name_of(data_type_of(context.type)), " engine cannot have a KV cache of ",
            name_of(group.dtype));
    if (group.kind == CacheKind::kLatent) continue;
    const auto index = static_cast<std::int32_t>(context.attention.size());
    AttentionConfig config =
        attention_config(group, num_heads_of(context.plan, index), context.type, limits);
    config.has_sharing_layers = has_sharing_layers(context.plan, index);
    config.split_short_slices = true;
    context.attention.emplace_back(config, std::min(group.lookahead, limits.max_tokens));
    workspace_bytes = std::max(workspace_bytes, context.attention.back().workspace_bytes());
  }
  context.attention_workspace = context.allocator.device(workspace_bytes, kWorkspace);
}

void allocate_workspaces(Context& context) {
  const SharedWorkspaces row = shared_workspaces_of(context.plan, context.sm);
  const auto allocate = [&](std::size_t bytes_per_row) {
    return context.allocator.device(context.memory.arena_rows * bytes_per_row, kWorkspace);
  };
  context.transformed = allocate(row.transformed);
  context.product = allocate(row.product);
  context.fp8_values = allocate(row.fp8_values);
  context.fp8_scales = allocate(row.fp8_scales);
  context.experts_workspace = allocate(row.experts);
}

// Float32 is for a product's output. Only routing reads that, and elementwise operations.
void check_types(const Operation& operation, const Context& context) {
  const auto* elementwise = std::get_if<ElementwiseOp>(&operation.op);
  if (elementwise != nullptr && elementwise->input.dtype == DataType::kFloat32) return;
  const Value* may_be_float32 = nullptr;
  if (const auto* op = std::get_if<LinearOp>(&operation.op)) may_be_float32 = &op->output;
  if (const auto* op = std::get_if<ExpertsOp>(&operation.op)) may_be_float32 = &op->router_logits;
  const Operands operands = operands_of(operation);
  for (const auto* values : {&operands.inputs, &operands.outputs}) {
    for (const Value& value : *values) {
      if (value.dtype == data_type_of(context.type) || has_own_type(operation, value)) continue;
      if (value.dtype == DataType::kFloat32 && may_be_float32 && value == *may_be_float32) continue;
      throw std::runtime_error(message("a value is ", name_of(value.dtype), ", not ",
                                       name_of(data_type_of(context.type))));
    }
  }
}

}  // namespace

KernelBinder::KernelBinder(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
                           const DeviceStep& step, Allocator& allocator)
    : context_{plan, memory, step, allocator, half_type_of(plan), current_device_properties().sm} {
  set_up_attention(context_, limits);
  allocate_workspaces(context_);
}

std::size_t KernelBinder::workspace_bytes_per_row(const Plan& plan) {
  std::size_t bytes = shared_workspaces_of(plan, current_device_properties().sm).total();
  std::set<Rope> ropes;
  for_each_field<Rope>(plan.operations, [&](const Rope& rope, FieldUse /*use*/) {
    if (ropes.insert(rope).second) bytes += rope_table_bytes(rope);
  });
  return bytes;
}

void KernelBinder::allocate_for_adapters() {
  std::size_t widest = 0;
  for (const Operation& operation : context_.plan.operations) {
    if (const auto* op = std::get_if<ExpertsOp>(&operation.op)) {
      const std::size_t slots = std::min<std::size_t>(op->top_k, op->experts.size());
      widest = std::max(widest, slots * op->experts.front().gate_up.rows);
    }
  }
  context_.expert_sums = context_.allocator.device(
      bytes_of(data_type_of(context_.type), context_.memory.arena_rows * widest), kWorkspace);
}

std::vector<Kernel> KernelBinder::bind_all() {
  std::vector<Kernel> kernels;
  const auto bind = [this](const auto& op) { return bind_operation(op, context_); };
  for (const Operation& operation : context_.plan.operations) {
    context_.index = kernels.size();
    try {
      check_types(operation, context_);
      kernels.emplace_back([&context = context_, name = operation.name.c_str(),
                            rows = operands_of(operation).outputs.front().rows,
                            kernel = std::visit(bind, operation.op)] {
        if (std::exchange(context.next_is_done, false) || context.step.count(rows) == 0) return;
        const ProfilerRange range(name);
        kernel();
      });
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(message("operation '", operation.name, "': ", error.what()));
    }
  }
  return kernels;
}

}  // namespace trtstack::cuda
