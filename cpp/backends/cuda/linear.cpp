#include "backends/cuda/linear.h"

#include <stdexcept>

#include "activation/column_transform.h"
#include "activation/soft_cap.h"
#include "dense_gemm/dense_gemm.h"
#include "runtime/engine/cuda_layouts.h"
#include "support/message.h"

namespace trtstack::cuda {
namespace {

struct Packing {
  std::string_view layout;
  std::size_t data_bytes = 0;
  std::size_t scale_bytes = 0;
};

std::optional<Packing> packing_for(const Weight& weight, HalfType type) {
  const std::size_t n = weight.rows;
  const std::size_t k = weight.columns;
  if (weight.element == data_type_of(type)) return Packing{kLayoutRows16Bit, 2 * n * k};
  if (weight.element == DataType::kInt8 || weight.element == DataType::kFloat8E4M3) {
    return Packing{kLayoutRows8Bit, n * k, n * sizeof(float)};
  }
  if (weight.element != DataType::kInt4) return std::nullopt;
  return Packing{kLayoutFragmentsInt4, int4_data_bytes(n, k),
                 int4_scale_bytes(n, k, weight.group_size)};
}

using Multiply = std::function<void(const GemmProblem&, cudaStream_t)>;

Multiply choose_product(const Weight& weight, const RowOutput& fp8_input, const MemoryMap& memory) {
  const void* data = memory.address(weight.data);
  if (fp8_input.data != nullptr) {
    const Fp8Scales scales{fp8_input.fp8_scales, memory.address<float>(weight.scales)};
    return [=](const GemmProblem& problem, cudaStream_t stream) {
      fp8_gemm(problem, data, scales, stream);
    };
  }
  const std::optional<WeightFormat> format = narrow_format_of(weight);
  if (!format) {
    return
        [=](const GemmProblem& problem, cudaStream_t stream) { dense_gemm(problem, data, stream); };
  }
  const NarrowWeight narrow{.format = *format,
                            .data = data,
                            .scales = memory.address(weight.scales),
                            .zero_points = memory.address(weight.zero_points),
                            .group_size = weight.group_size};
  return [=](const GemmProblem& problem, cudaStream_t stream) {
    weight_only_gemm(problem, narrow, stream);
  };
}

}  // namespace

DataType data_type_of(HalfType type) {
  return type == HalfType::kFloat16 ? DataType::kFloat16 : DataType::kBFloat16;
}

ActivationFunction function_of(Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return ActivationFunction::kSilu;
    case Activation::kGeluTanh:
      return ActivationFunction::kGeluTanh;
    case Activation::kGelu:
      return ActivationFunction::kGelu;
    case Activation::kRelu:
      return ActivationFunction::kRelu;
    case Activation::kIdentity:
      break;
  }
  return ActivationFunction::kIdentity;
}

std::optional<WeightFormat> narrow_format_of(const Weight& weight) {
  if (weight.element == DataType::kInt4) return WeightFormat::kInt4;
  if (weight.element == DataType::kInt8) return WeightFormat::kInt8;
  if (weight.element == DataType::kFloat8E4M3) return WeightFormat::kE4m3;
  return std::nullopt;
}

void check_weight(const Weight& weight, HalfType type) {
  const auto require = [&](bool holds, const auto&... fault) {
    if (!holds) throw std::runtime_error(message("weight '", weight.name, "' ", fault...));
  };
  const std::optional<Packing> packing = packing_for(weight, type);
  require(packing && packing->layout == weight.layout, "holds ", name_of(weight.element),
          " in the layout '", weight.layout, "', which the cuda target cannot read");
  const auto size_of = [](const std::optional<Constant>& array) { return array ? array->size : 0; };
  require(weight.data.size == packing->data_bytes && size_of(weight.scales) == packing->scale_bytes,
          "has the wrong size for its shape");
  require(!weight.zero_points || (weight.element == DataType::kInt4 &&
                                  weight.zero_points->size == packing->scale_bytes),
          "has zero points that do not suit its shape");
  require(weight.activations == ActivationFormat::kUnquantized ||
              (has_fp8_activations(weight) && weight.element == DataType::kFloat8E4M3),
          "has an activation format that the cuda target lacks");
}

bool takes_fp8_input(const LinearOp& op, int sm) {
  return has_fp8_activations(op.weight) && sm >= kFirstSmWithFp8;
}

bool transforms_input(const LinearOp& op) {
  return op.weight.permutation || op.weight.pre_quant_scale;
}

bool has_activation(const LinearOp& op) {
  return op.gated || op.activation != Activation::kIdentity;
}

Kernel bind_linear(const LinearOp& op, HalfType type, const LinearBuffers& buffers,
                   const MemoryMap& memory, const Step& step) {
  check_weight(op.weight, type);
  const bool in_fp8 = buffers.fp8_input.data != nullptr;
  const bool transforms = transforms_input(op);
  const bool quantizes = in_fp8 && !buffers.input_is_in_fp8 && !transforms;
  const bool activates = has_activation(op);
  const Rows kind = op.input.rows;

  RowOutput input{transforms ? buffers.transformed : memory.address(op.input)};
  if (in_fp8) input = buffers.fp8_input;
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
                                   .output = buffers.fp8_input};
  GemmProblem problem{.type = type,
                      .n = op.weight.rows,
                      .k = op.weight.columns,
                      .input = input.data,
                      .input_stride = op.weight.columns,
                      .bias = memory.address<float>(op.bias),
                      .output = activates ? buffers.product : buffers.output.data,
                      .output_stride = op.weight.rows,
                      .float32_output = op.output.dtype == DataType::kFloat32};
  ActivationArguments activation{.type = type,
                                 .width = op.output.width,
                                 .function = function_of(op.activation),
                                 .gated = op.gated,
                                 .input = buffers.product,
                                 .output = buffers.output};
  if (problem.float32_output && activates) {
    throw std::runtime_error("a float32 output cannot have an activation");
  }
  if (op.soft_cap && !problem.float32_output) {
    throw std::runtime_error("only a float32 output can be soft-capped");
  }
  return [=, &step, cap = op.soft_cap,
          multiply = choose_product(op.weight, buffers.fp8_input, memory)]() mutable {
    transform.rows = quantization.rows = problem.rows = activation.rows = step.count(kind);
    if (transforms) launch_column_transform(transform, step.stream);
    if (quantizes) launch_activation(quantization, step.stream);
    multiply(problem, step.stream);
    if (activates) launch_activation(activation, step.stream);
    if (cap) {
      launch_soft_cap(static_cast<float*>(problem.output), problem.rows * problem.output_stride,
                      *cap, step.stream);
    }
  };
}

}  // namespace trtstack::cuda
