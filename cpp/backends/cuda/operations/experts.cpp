#include "backends/cuda/operations/experts.h"

#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/weights.h"
#include "common/check.h"
#include "experts/experts.h"
#include "runtime/engine/cuda_layouts.h"

namespace trtstack::cuda {
namespace {

void check_expert(const Weight& weight, const Weight& first, HalfType type) {
  check_weight(weight, type);
  const auto refuse_if = [&](bool fault, const char* what) {
    require(!fault, "weight '", weight.name, "' has ", what,
            ", which the cuda target lacks for experts");
  };
  refuse_if(weight.permutation.has_value(), "an act-order permutation");
  refuse_if(weight.pre_quant_scale.has_value(), "a pre-quant scale");
  refuse_if(has_fp8_activations(weight), "FP8 activations with a scale for each row");
  refuse_if(weight.activations != first.activations || weight.layout != first.layout,
            "another format than the first expert");
  refuse_if(weight.zero_points.has_value() != first.zero_points.has_value(),
            "another kind of zero points than the first expert");
}

ExpertsShape shape_of(const ExpertsOp& op) {
  return {.hidden_size = op.input.width,
          .intermediate_size = op.experts.front().down.columns,
          .num_experts = op.num_experts,
          .top_k = op.top_k,
          .first_expert = op.first_expert,
          .num_held = static_cast<int>(op.experts.size())};
}

bool takes_fp8_inputs(const ExpertsOp& op, int sm) {
  const Expert& first = op.experts.front();
  return takes_block_fp8_input(first.gate_up, sm) && takes_block_fp8_input(first.down, sm);
}

using Tables = std::vector<std::shared_ptr<std::byte>>;

const void* upload(std::span<const std::byte> bytes, Context& context, Tables& kept) {
  std::byte* copy = kept.emplace_back(context.allocator.device(bytes.size(), "the weights")).get();
  check(cudaMemcpyAsync(copy, bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                        context.step.stream),
        "uploading the experts' addresses");
  check(cudaStreamSynchronize(context.step.stream), "uploading the experts' addresses");
  return copy;
}

ExpertWeights weights_of(const ExpertsOp& op, Weight Expert::* matrix, Context& context,
                         Tables& kept) {
  const Weight& first = op.experts.front().*matrix;
  std::vector<ExpertArrays> table;
  for (const Expert& expert : op.experts) {
    check_expert(expert.*matrix, first, context.type);
    const NarrowWeight own = narrow_weight_of(expert.*matrix, context.memory);
    table.push_back({own.data, own.scales, own.zero_points, own.row_scales, own.levels});
  }
  ExpertWeights weights{narrow_format_of(first), first.group_size, table.front()};
  if (weights.format && takes_fp8_inputs(op, context.sm)) {
    weights.fp8_description = upload(
        describe_fp8_experts(*weights.format, table, first.rows, first.columns), context, kept);
  } else {
    weights.table =
        static_cast<const ExpertArrays*>(upload(std::as_bytes(std::span(table)), context, kept));
  }
  return weights;
}

ExpertsAmendment adapters_of(const ExpertsOp& op, int operation, const Context& context) {
  return {context.expert_sums.get(), [&op, operation, &context](const SlotProduct& slots) {
            AdapterProduct adapted = context.for_step({.n = slots.n,
                                                       .k = slots.k,
                                                       .operation = operation,
                                                       .matrix = slots.is_gate_up ? 0 : 1,
                                                       .input = slots.input,
                                                       .output = slots.output,
                                                       .tiles = slots.tiles,
                                                       .tile_rows = slots.tile_rows,
                                                       .slot_rows = slots.slot_rows,
                                                       .gathers = slots.is_gate_up},
                                                      op.input.rows);
            adapted.rows = slots.max_tiles * slots.tile_rows;
            launch_adapters(adapted, context.step.stream);
          }};
}

}  // namespace

std::size_t workspace_bytes_per_row(const ExpertsOp& op, int sm) {
  return experts_workspace_bytes(shape_of(op), 1) +
         (takes_fp8_inputs(op, sm) ? fp8_experts_workspace_bytes(shape_of(op), 1) : 0);
}

// The kernel owns the tables of its experts' addresses.
template <>
Kernel bind_operation(const ExpertsOp& op, Context& context) {
  const MemoryMap& memory = context.memory;
  const DeviceStep& step = context.step;
  Tables tables;
  ExpertsArguments arguments{.type = context.type,
                             .shape = shape_of(op),
                             .normalize = op.normalize,
                             .activation = function_of(op.activation),
                             .router_logits = memory.address(op.router_logits),
                             .router_stride = op.router_logits.width,
                             .float32_router = op.router_logits.dtype == DataType::kFloat32,
                             .gate_up = weights_of(op, &Expert::gate_up, context, tables),
                             .down = weights_of(op, &Expert::down, context, tables),
                             .input = memory.address(op.input),
                             .output = memory.address(op.output),
                             .workspace = context.experts_workspace.get()};

  std::optional<SigmoidRule> sigmoid;
  if (const auto& rule = op.sigmoid) {
    sigmoid = {memory.address<float>(rule->selection_bias), rule->num_groups, rule->top_groups};
  }
  const ExpertsEpilogue epilogue{op.scale, memory.address(op.addend),
                                 memory.address<float>(op.down_bias),
                                 memory.address<float>(op.expert_scales)};
  const GateClamp clamp = op.clamp.value_or(GateClamp{});
  const ExpertsGate gate{memory.address<float>(op.gate_up_bias),
                         clamp.limit,
                         clamp.alpha,
                         clamp.up_offset,
                         op.weighs_input,
                         op.gated};
  return [arguments, sigmoid, epilogue, gate, tables, kind = op.input.rows, &step, &op, &context,
          index = static_cast<int>(context.index)]() mutable {
    arguments.rows = step.count(kind);
    arguments.real_rows = step.real_counts + (kind == Rows::kTokens ? 0 : 1);
    launch_experts(arguments, step.stream, sigmoid, epilogue, gate,
                   step.has_adapters() ? adapters_of(op, index, context) : ExpertsAmendment{});
  };
}

}  // namespace trtstack::cuda
