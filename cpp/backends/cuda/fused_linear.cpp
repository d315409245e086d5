#include "backends/cuda/fused_linear.h"

#include <utility>

#include "backends/cuda/operations/linear.h"
#include "backends/cuda/weights.h"
#include "common/candidates.h"

namespace trtstack::cuda {
namespace {

// A value with no offset lies outside the arena.
bool share_bytes(const std::optional<Value>& a, const std::optional<Value>& b) {
  return a && b && a->offset && b->offset &&
         *a->offset < *b->offset + bytes_of(b->dtype, b->width) &&
         *b->offset < *a->offset + bytes_of(a->dtype, a->width);
}

}  // namespace

FusedLinear::FusedLinear(std::size_t index, Context& context)
    : context_(context),
      index_(index),
      op_(std::get<LinearOp>(context.plan.operations[index].op)),
      weight_{.data = context.memory.address(op_.weight.data)} {
  if (takes_fp8_input(op_, context.sm)) {
    weight_.fp8_scales = {reinterpret_cast<float*>(context.fp8_scales.get()),
                          context.memory.address<float>(op_.weight.scales)};
  } else if (narrow_format_of(op_.weight)) {
    weight_.narrow = narrow_weight_of(op_.weight, context.memory);
  }
}

std::optional<FusedLinear> FusedLinear::at(std::size_t index, Context& context) {
  const auto& operations = context.plan.operations;
  if (index >= operations.size() || !std::holds_alternative<LinearOp>(operations[index].op)) {
    return std::nullopt;
  }
  const FusedLinear linear(index, context);
  return can_fuse(linear.weight_, {}, 1) ? std::optional(linear) : std::nullopt;
}

std::optional<FusedLinear> FusedLinear::after(const NormOp& norm, Context& context) {
  auto reader = at(context.index + 1, context);
  if (!reader || norm.head_size || reader->op_.input != norm.output ||
      transforms_input(reader->op_)) {
    return std::nullopt;
  }
  // The builder keeps these apart, but did not in 0.1.0.
  const std::optional<Value> written[] = {norm.output, norm.sum, reader->op_.output};
  for (const std::optional<Value>& value : written) {
    if (share_bytes(value, norm.input) || share_bytes(value, norm.residual)) return std::nullopt;
  }
  return reader;
}

bool FusedLinear::is_chosen(std::string_view family, std::string_view candidate, int rows) const {
  if (context_.step.has_adapters()) return false;  // they come between the product and the rest
  const Site site(family, rows,
                  {{"n", op_.weight.rows},
                   {"k", op_.weight.columns},
                   {"type", context_.type},
                   {"weight", op_.weight.element},
                   {"group", op_.weight.group_size},
                   {"inputs", op_.weight.activations},
                   {"gated", op_.gated}});
  return site.takes(candidate);
}

bool FusedLinear::takes(const NormArguments& norm) const {
  const bool is_taken = can_fuse(weight_, norm, norm.rows) &&
                        is_chosen("norm before a product", "fused/norm", norm.rows);
  if (is_taken) context_.prologue = norm;
  return is_taken;
}

bool FusedLinear::takes(const ActivationArguments& quantization) const {
  const bool is_taken =
      can_fuse(weight_, quantization, quantization.rows) &&
      is_chosen("quantization before a product", "fused/quantization", quantization.rows);
  if (is_taken) context_.prologue = quantization;
  return is_taken;
}

bool FusedLinear::run(GemmProblem problem, const ActivationArguments& activation) const {
  if (problem.rows > kMostFusedRows) return false;
  const Prologue prologue = std::exchange(context_.prologue, {});
  const cudaStream_t stream = context_.step.stream;

  // An FP8 scale needs the whole row, so the next product quantizes what this one activates.
  void* const activated = context_.memory.address(op_.output);
  const ActivationArguments quantization{.type = activation.type,
                                         .rows = activation.rows,
                                         .width = activation.width,
                                         .input = activated,
                                         .output = activation.output};
  const bool hands_over_fp8 = activation.output.fp8_scales != nullptr;
  const auto reader = hands_over_fp8 ? at(index_ + 1, context_) : std::nullopt;
  if (has_activation(op_) &&
      (!hands_over_fp8 || (reader && can_fuse(reader->weight_, quantization, problem.rows))) &&
      is_chosen("activation after a product", "fused/activation", problem.rows)) {
    problem.output = activated;
    fused_gemm(problem, weight_, prologue, {activation.function, activation.gated}, stream);
    if (hands_over_fp8) context_.prologue = quantization;
    return true;
  }
  if (std::holds_alternative<std::monostate>(prologue)) return false;
  fused_gemm(problem, weight_, prologue, {}, stream);
  if (has_activation(op_)) launch_activation(activation, stream);
  return true;
}

}  // namespace trtstack::cuda
