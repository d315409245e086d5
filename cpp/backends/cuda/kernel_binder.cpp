#include "backends/cuda/kernel_binder.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "backends/cuda/attention_config.h"
#include "backends/cuda/experts.h"
#include "backends/cuda/handles.h"
#include "backends/cuda/linear.h"
#include "batch_ops/batch_ops.h"
#include "collective/all_reduce.h"
#include "common/device_properties.h"
#include "embedding/embedding.h"
#include "norm/norm.h"
#include "norm/qk_norm.h"
#include "support/message.h"

namespace trtstack::cuda {
namespace {

constexpr std::string_view kWorkspace = "workspaces (lower max_num_tokens)";

HalfType half_type_of(const Plan& plan) {
  const Operands first = operands_of(plan.operations.front());
  const DataType type = (first.inputs.empty() ? first.outputs : first.inputs).front().dtype;
  return type == DataType::kBFloat16 ? HalfType::kBFloat16 : HalfType::kFloat16;
}

int num_heads_of(const Plan& plan, std::int32_t group) {
  int heads = 0;
  for (const Operation& operation : plan.operations) {
    const auto* op = std::get_if<AttentionOp>(&operation.op);
    if (op == nullptr || op->kv_group != group) continue;
    if (heads != 0 && heads != op->num_heads) {
      throw std::runtime_error("the layers of a KV group differ in their number of heads");
    }
    heads = op->num_heads;
  }
  return heads;
}

bool contains(const std::vector<Value>& values, const Value& value) {
  return std::ranges::find(values, value) != values.end();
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
      if (takes_fp8_input(*op, sm)) widen(row.fp8_values, op->input.width);
    } else if (const auto* mixture = std::get_if<ExpertsOp>(&operation.op)) {
      widen(row.experts, experts_workspace_bytes(shape_of(*mixture), 1));
    }
  }
  return row;
}

// Of one row: a cosine and a sine for each frequency. LongRoPE's table is chosen from two more.
std::size_t rope_table_bytes(const Rope& rope) {
  return (rope.long_inverse_frequencies ? 3 : 1) * 2 * rope.inverse_frequencies.size;
}

}  // namespace

KernelBinder::KernelBinder(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
                           const Step& step, Allocator& allocator)
    : plan_(plan),
      memory_(memory),
      step_(step),
      allocator_(allocator),
      type_(half_type_of(plan)),
      sm_(current_device_properties().sm) {
  set_up_attention(limits);
  allocate_workspaces();
}

void KernelBinder::set_up_attention(const StepLimits& limits) {
  std::size_t workspace_bytes = 0;
  for (const KvGroup& group : plan_.kv_groups) {
    const bool fp8_cache = group.dtype == DataType::kFloat8E4M3;
    if (!fp8_cache && group.dtype != data_type_of(type_)) {
      throw std::runtime_error(message("a ", name_of(data_type_of(type_)),
                                       " engine cannot have a KV cache of ", name_of(group.dtype)));
    }
    const int num_heads = num_heads_of(plan_, static_cast<std::int32_t>(attention_.size()));
    AttentionConfig config = attention_config(group, num_heads, type_, limits);
    config.split_short_slices = true;
    attention_.emplace_back(config);
    workspace_bytes = std::max(workspace_bytes, attention_.back().workspace_bytes());
  }
  attention_workspace_ = allocator_.device(workspace_bytes, kWorkspace);
}

void KernelBinder::allocate_workspaces() {
  const SharedWorkspaces row = shared_workspaces_of(plan_, sm_);
  const auto allocate = [this](std::size_t bytes_per_row) {
    return allocator_.device(memory_.arena_rows * bytes_per_row, kWorkspace);
  };
  transformed_ = allocate(row.transformed);
  product_ = allocate(row.product);
  fp8_values_ = allocate(row.fp8_values);
  fp8_scales_ = allocate(row.fp8_scales);
  experts_workspace_ = allocate(row.experts);
}

std::size_t KernelBinder::workspace_bytes_per_row(const Plan& plan) {
  std::size_t bytes = shared_workspaces_of(plan, current_device_properties().sm).total();
  std::set<Rope> ropes;
  for (const Operation& operation : plan.operations) {
    const auto* op = std::get_if<AttentionOp>(&operation.op);
    if (op != nullptr && op->rope && ropes.insert(*op->rope).second) {
      bytes += rope_table_bytes(*op->rope);
    }
  }
  return bytes;
}

std::vector<Kernel> KernelBinder::bind_all() {
  std::vector<Kernel> kernels;
  for (std::size_t index = 0; index < plan_.operations.size(); ++index) {
    const Operation& operation = plan_.operations[index];
    const Operands operands = operands_of(operation);
    try {
      check_types(operation);
      kernels.emplace_back(
          [&step = step_, name = operation.name.c_str(), rows = operands.outputs.front().rows,
           kernel = std::visit([&](const auto& op) { return bind(op, index); }, operation.op)] {
            if (step.count(rows) == 0) return;
            const ProfilerRange range(name);
            kernel();
          });
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(message("operation '", operation.name, "': ", error.what()));
    }
  }
  return kernels;
}

// Float32 is for a product's output, and a router's logits are the only such that anything reads.
void KernelBinder::check_types(const Operation& operation) const {
  const Value* may_be_float32 = nullptr;
  if (const auto* op = std::get_if<LinearOp>(&operation.op)) may_be_float32 = &op->output;
  if (const auto* op = std::get_if<ExpertsOp>(&operation.op)) may_be_float32 = &op->router_logits;
  const Operands operands = operands_of(operation);
  for (const auto* values : {&operands.inputs, &operands.outputs}) {
    for (const Value& value : *values) {
      if (!value.offset || value.dtype == data_type_of(type_)) continue;
      if (value.dtype == DataType::kFloat32 && may_be_float32 && value == *may_be_float32) continue;
      throw std::runtime_error(
          message("a value is ", name_of(value.dtype), ", not ", name_of(data_type_of(type_))));
    }
  }
}

// Whether this operation quantizes its output itself, because only the FP8 product that comes next
// reads it.
bool KernelBinder::hands_over_fp8(std::size_t index) const {
  const auto& operations = plan_.operations;
  if (index + 1 >= operations.size()) return false;
  const auto* producer = std::get_if<LinearOp>(&operations[index].op);
  const auto* reader = std::get_if<LinearOp>(&operations[index + 1].op);
  const bool can_quantize = std::holds_alternative<NormOp>(operations[index].op) ||
                            (producer != nullptr && has_activation(*producer));
  const Value value = operands_of(operations[index]).outputs.front();
  if (!can_quantize || reader == nullptr || !takes_fp8_input(*reader, sm_) ||
      transforms_input(*reader) || reader->input != value) {
    return false;
  }
  for (std::size_t later = index + 2; later < operations.size(); ++later) {
    const Operands operands = operands_of(operations[later]);
    if (contains(operands.inputs, value)) return false;
    if (contains(operands.outputs, value)) break;  // its place now holds something else
  }
  return true;
}

RowOutput KernelBinder::output_of(std::size_t index, const Value& value) const {
  if (!hands_over_fp8(index)) return {memory_.address(value)};
  return fp8_input_of(std::get<LinearOp>(plan_.operations[index + 1].op));
}

RowOutput KernelBinder::fp8_input_of(const LinearOp& op) const {
  if (!takes_fp8_input(op, sm_)) return {};
  return {fp8_values_.get(), reinterpret_cast<float*>(fp8_scales_.get()),
          op.weight.activation_scale.value_or(0)};
}

Kernel KernelBinder::bind(const EmbeddingOp& op, std::size_t /*index*/) {
  const DataType half = data_type_of(type_);
  check_weight(op.table, type_);
  if (op.position_table) check_weight(*op.position_table, type_);
  if ((op.table.element != half && op.table.element != DataType::kInt8) ||
      (op.position_table && op.position_table->element != half)) {
    throw std::runtime_error("an embedding must be 16-bit or int8, and its positions 16-bit");
  }
  EmbeddingArguments arguments{
      .type = type_,
      .width = op.output.width,
      .table = memory_.address(op.table.data),
      .table_scales = memory_.address<float>(op.table.scales),
      .position_table = op.position_table ? memory_.address(op.position_table->data) : nullptr,
      .output = memory_.address(op.output),
      .first_token = op.first_token,
      .table_rows = op.table.rows,
      .scale = op.scale};
  return [arguments, &step = step_]() mutable {
    arguments.rows = step.num_tokens;
    arguments.tokens = step.tokens;
    arguments.positions = step.positions;
    launch_embedding(arguments, step.stream);
  };
}

Kernel KernelBinder::bind(const NormOp& op, std::size_t index) {
  NormArguments arguments{.type = type_,
                          .width = op.input.width,
                          .subtract_mean = op.kind == NormKind::kLayer,
                          .epsilon = op.epsilon,
                          .scale = memory_.address<float>(op.scale),
                          .bias = memory_.address<float>(op.bias),
                          .input = memory_.address(op.input),
                          .residual = memory_.address(op.residual),
                          .sum = memory_.address(op.sum),
                          .output = output_of(index, op.output)};
  return [arguments, kind = op.input.rows, &step = step_]() mutable {
    arguments.rows = step.count(kind);
    launch_norm(arguments, step.stream);
  };
}

Kernel KernelBinder::bind(const LinearOp& op, std::size_t index) {
  const LinearBuffers buffers{.fp8_input = fp8_input_of(op),
                              .input_is_in_fp8 = index > 0 && hands_over_fp8(index - 1),
                              .transformed = transformed_.get(),
                              .product = product_.get(),
                              .output = output_of(index, op.output)};
  return bind_linear(op, type_, buffers, memory_, step_);
}

Kernel KernelBinder::bind(const AttentionOp& op, std::size_t /*index*/) {
  AttentionArguments arguments{.qkv = memory_.address(op.qkv),
                               .qkv_stride = op.qkv.width,
                               .output = memory_.address(op.output),
                               .output_stride = op.output.width,
                               .scale = op.scale,
                               .k_scale = op.k_scale,
                               .v_scale = op.v_scale,
                               .workspace = attention_workspace_.get(),
                               .soft_cap = op.soft_cap.value_or(0)};
  Kernel fill_rope_table;
  if (op.rope) {
    std::tie(arguments.rope_table, fill_rope_table) = bind_rope(*op.rope);
    arguments.rope_pairs = op.rope->num_pairs();
  }
  return [this, &op, arguments, fill_rope_table, normalize_qk = bind_qk_norm(op)]() mutable {
    const PagedAttention& attention = attention_[op.kv_group];
    const KvPool& pool = memory_.kv_pools[op.kv_group];
    const GroupStep& group = step_.groups[op.kv_group];
    arguments.cache = pool.data + attention.block_bytes() * (pool.num_blocks + 1) * op.kv_layer;
    arguments.work_list = group.work_list;
    arguments.block_tables = step_.block_tables;
    if (fill_rope_table) fill_rope_table();
    if (normalize_qk) normalize_qk();
    attention.launch(group.attention, arguments, step_.stream);
  };
}

std::pair<const float*, Kernel> KernelBinder::bind_rope(const Rope& rope) {
  DeviceBuffer& buffer = rope_tables_[rope];
  if (buffer) return {reinterpret_cast<const float*>(buffer.get()), nullptr};
  buffer = allocator_.device(memory_.arena_rows * rope_table_bytes(rope), kWorkspace);
  auto* table = reinterpret_cast<float*>(buffer.get());
  return {table, [this, &rope, table] { launch_rope(rope, table); }};
}

void KernelBinder::launch_rope(const Rope& rope, float* table) const {
  const auto fill = [&](float* rows, const Constant& frequencies) {
    launch_rope_table(rows, step_.positions, step_.num_tokens, memory_.address<float>(frequencies),
                      rope.num_pairs(), rope.magnitude, step_.stream);
  };
  if (!rope.long_inverse_frequencies) return fill(table, rope.inverse_frequencies);
  const int width = 2 * rope.num_pairs();
  const std::ptrdiff_t size = std::ptrdiff_t{step_.num_tokens} * width;
  fill(table + size, rope.inverse_frequencies);
  fill(table + 2 * size, *rope.long_inverse_frequencies);
  // It moves bits, so a float passes as two of its 16-bit elements.
  launch_select_rows(table, table + size, step_.rope_rows, step_.num_tokens, 2 * width,
                     step_.stream);
}

Kernel KernelBinder::bind_qk_norm(const AttentionOp& op) const {
  if (!op.qk_norm) return nullptr;
  const KvGroup& group = plan_.kv_groups[op.kv_group];
  QkNormArguments arguments{.type = type_,
                            .num_heads = op.num_heads,
                            .num_kv_heads = group.num_kv_heads,
                            .head_size = group.head_size,
                            .epsilon = op.qk_norm->epsilon,
                            .q_scale = memory_.address<float>(op.qk_norm->q_scale),
                            .k_scale = memory_.address<float>(op.qk_norm->k_scale),
                            .input = memory_.address(op.qkv),
                            .output = memory_.address(op.qkv)};
  return [arguments, &step = step_]() mutable {
    arguments.rows = step.num_tokens;
    launch_qk_norm(arguments, step.stream);
  };
}

Kernel KernelBinder::bind(const ExpertsOp& op, std::size_t /*index*/) {
  return bind_experts(op, type_, experts_workspace_.get(), memory_, step_, allocator_);
}

Kernel KernelBinder::bind(const AllReduceOp& op, std::size_t /*index*/) {
  return [this, &op] {
    const std::size_t rows = step_.count(op.input.rows);
    launch_all_reduce(type_, memory_.address(op.input), memory_.address(op.output),
                      rows * op.input.width, step_.stream);
  };
}

Kernel KernelBinder::bind(const SelectRowsOp& op, std::size_t /*index*/) {
  return [this, &op] {
    launch_select_rows(memory_.address(op.output), memory_.address(op.input), step_.output_rows,
                       step_.num_outputs, op.input.width, step_.stream);
  };
}

}  // namespace trtstack::cuda
