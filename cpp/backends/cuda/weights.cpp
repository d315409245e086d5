#include "backends/cuda/weights.h"

#include "runtime/engine/cuda_layouts.h"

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
  const auto require_weight = [&](bool holds, const auto&... fault) {
    require(holds, "weight '", weight.name, "' ", fault...);
  };
  const std::optional<Packing> packing = packing_for(weight, type);
  require_weight(packing && packing->layout == weight.layout, "holds ", name_of(weight.element),
                 " in the layout '", weight.layout, "', which the cuda target cannot read");
  const auto size_of = [](const std::optional<Constant>& array) { return array ? array->size : 0; };
  require_weight(
      weight.data.size == packing->data_bytes && size_of(weight.scales) == packing->scale_bytes,
      "has the wrong size for its shape");
  require_weight(!weight.zero_points || (weight.element == DataType::kInt4 &&
                                         weight.zero_points->size == packing->scale_bytes),
                 "has zero points that do not suit its shape");
  require_weight(weight.activations == ActivationFormat::kUnquantized ||
                     (has_fp8_activations(weight) && weight.element == DataType::kFloat8E4M3),
                 "has an activation format that the cuda target lacks");
}

}  // namespace trtstack::cuda
