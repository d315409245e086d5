#include "backends/cuda/operations/linear.h"

#include <algorithm>

#include "activation/column_transform.h"
#include "activation/soft_cap.h"
#include "backends/cuda/fp4_product.h"
#include "backends/cuda/fused_linear.h"
#include "backends/cuda/weights.h"
#include "block_fp8_gemm/block_fp8_gemm.h"
#include "dense_gemm/dense_gemm.h"
#include "runtime/engine/cuda_layouts.h"

namespace trtstack::cuda {
namespace {

using Multiply = std::function<void(const GemmProblem&, cudaStream_t)>;

Multiply choose_product(const LinearOp& op, const RowOutput& fp8_input, const Context& context) {
  const Weight& weight = op.weight;
  if (takes_fp4_input(op, context.sm)) return bind_fp4_product(weight, context);
  const MemoryMap& memory = context.memory;
  const void* data = memory.address(weight.data);
  if (fp8_input.data != nullptr) {
    const Fp8Scales scales{fp8_input.fp8_scales, memory.address<float>(weight.scales)};
    return [=](const GemmProblem& problem, cudaStream_t stream) {
      fp8_gemm(problem, data, scales, stream);
    };
  }
  if (takes_block_fp8_input(weight, context.sm)) {
    const BlockFp8Weight fp8{data, memory.address(weight.scales), is_block_fp8(weight)};
    return
        [=, workspace = context.fp8_values.get()](const GemmProblem& problem, cudaStream_t stream) {
          block_fp8_gemm(problem, fp8, workspace, stream);
        };
  }
  if (!narrow_format_of(weight)) {
    return
        [=](const GemmProblem& problem, cudaStream_t stream) { dense_gemm(problem, data, stream); };
  }
  const NarrowWeight narrow = narrow_weight_of(weight, memory);
  return [=](const GemmProblem& problem, cudaStream_t stream) {
    weight_only_gemm(problem, narrow, stream);
  };
}

bool contains(const std::vector<Value>& values, const Value& value) {
  return std::ranges::find(values, value) != values.end();
}

// Whether this operation quantizes its output itself, because only the FP8 product that comes next
// reads it.
bool hands_over_fp8(std::size_t index, const Context& context) {
  const auto& operations = context.plan.operations;
  if (index + 1 >= operations.size()) return false;
  const auto* producer = std::get_if<LinearOp>(&operations[index].op);
  const auto* reader = std::get_if<LinearOp>(&operations[index + 1].op);
  const auto* norm = std::get_if<NormOp>(&operations[index].op);
  const bool can_quantize =
      (norm != nullptr && !norm->head_size) || (producer != nullptr && has_activation(*producer));
  const Value value = operands_of(operations[index]).outputs.front();
  if (!can_quantize || reader == nullptr || !takes_fp8_input(*reader, context.sm) ||
      transforms_input(*reader) || reader->input != value) {
    return false;
  }
  const std::optional<DraftHead>& head = context.plan.draft_head;
  if (head && head->chain && std::cmp_greater_equal(index, head->first_operation) &&
      value == head->chain->next_state) {
    return false;
  }
  for (std::size_t later = index + 2; later < operations.size(); ++later) {
    const Operands operands = operands_of(operations[later]);
    if (contains(operands.inputs, value)) return false;
    if (contains(operands.outputs, value)) break;  // its place now holds something else
  }
  return true;
}

// Null unless takes_fp8_input().
RowOutput fp8_input_of(const LinearOp& op, const Context& context) {
  if (!takes_fp8_input(op, context.sm)) return {};
  return {context.fp8_values.get(), reinterpret_cast<float*>(context.fp8_scales.get()),
          op.weight.activation_scale.value_or(0)};
}

}  // namespace

bool takes_fp8_input(const LinearOp& op, int sm) {
  return has_fp8_activations(op.weight) && sm >= kFirstSmWithFp8 &&
         (op.output.dtype != DataType::kFloat32 || sm == 90);
}

bool transforms_input(const LinearOp& op) {
  return op.weight.permutation || op.weight.pre_quant_scale;
}

bool has_activation(const LinearOp& op) {
  return op.gated || op.activation != Activation::kIdentity;
}

RowOutput row_output_of(const Value& value, const Context& context) {
  if (!hands_over_fp8(context.index, context)) return {context.memory.address(value)};
  return fp8_input_of(std::get<LinearOp>(context.plan.operations[context.index + 1].op), context);
}

template <>
Kernel bind_operation(const LinearOp& op, Context& context) {
  const MemoryMap& memory = context.memory;
  const HalfType type = context.type;
  const RowOutput fp8_input = fp8_input_of(op, context);
  const RowOutput output = row_output_of(op.output, context);
  const bool input_is_in_fp8 = context.index > 0 && hands_over_fp8(context.index - 1, context);
  check_weight(op.weight, type);
  const bool in_fp8 = fp8_input.data != nullptr;
  const bool transforms = transforms_input(op);
  const bool quantizes = in_fp8 && !input_is_in_fp8 && !transforms;
  const bool activates = has_activation(op);
  const Rows kind = op.input.rows;

  RowOutput input{transforms ? context.transformed.get() : memory.address(op.input)};
  if (in_fp8) input = fp8_input;
  ColumnTransformArguments transform{
      .type = type,
      .width = op.input.width,
      .permutation = memory.address<std::int32_t>(op.weight.permutation),
      .scale = memory.address<float>(op.weight.pre_quant_scale),
      .input = memory.address(op.input),
      .output = input};
  ActivationArguments quantization{.type = type,
                                   .width = op.input.width,
                                   .input = memory.address(op.input),
                                   .output = fp8_input};
  GemmProblem problem{.type = type,
                      .n = op.weight.rows,
                      .k = op.weight.columns,
                      .input = input.data,
                      .input_stride = op.weight.columns,
                      .bias = memory.address<float>(op.bias),
                      .output = activates ? context.product.get() : output.data,
                      .output_stride = op.weight.rows,
                      .float32_output = op.output.dtype == DataType::kFloat32};
  ActivationArguments activation{.type = type,
                                 .width = op.output.width,
                                 .function = function_of(op.activation),
                                 .gated = op.gated,
                                 .input = context.product.get(),
                                 .output = output};
  require(!problem.float32_output || !activates, "a float32 output cannot have an activation");
  require(!op.soft_cap || problem.float32_output, "only a float32 output can be soft-capped");
  const std::optional<FusedLinear> fused = FusedLinear::at(context.index, context);
  // The kernel before may have left the input in FP8 alone.
  const AdapterProduct adapted{.n = op.weight.rows,
                               .k = op.weight.columns,
                               .operation = static_cast<int>(context.index),
                               .input = input_is_in_fp8 ? fp8_input.data : memory.address(op.input),
                               .fp8_scales = input_is_in_fp8 ? fp8_input.fp8_scales : nullptr,
                               .bias = problem.bias,
                               .output = problem.output,
                               .float32_output = problem.float32_output};
  return [=, &context, &step = context.step, cap = op.soft_cap,
          multiply = choose_product(op, fp8_input, context)]() mutable {
    transform.rows = quantization.rows = problem.rows = activation.rows = step.count(kind);
    if (transforms) launch_column_transform(transform, step.stream);
    if (quantizes && !(fused && fused->takes(quantization))) {
      launch_activation(quantization, step.stream);
    }
    if (!(fused && fused->run(problem, activation))) {
      multiply(problem, step.stream);
      if (step.has_adapters()) launch_adapters(context.for_step(adapted, kind), step.stream);
      if (activates) launch_activation(activation, step.stream);
    }
    if (cap) {
      launch_soft_cap(static_cast<float*>(problem.output), problem.rows * problem.output_stride,
                      *cap, step.stream);
    }
  };
}

}  // namespace trtstack::cuda
