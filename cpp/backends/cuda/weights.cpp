#include "backends/cuda/weights.h"

#include "block_fp8_gemm/block_fp8_gemm.h"
#include "runtime/engine/cuda_layouts.h"

namespace trtstack::cuda {
namespace {

struct Packing {
  std::string_view layout;
  std::size_t data_bytes = 0;
  std::size_t scale_bytes = 0;
  bool has_row_scales = false;
};

std::string_view layout_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kInt4:
      return kLayoutFragmentsInt4;
    case WeightFormat::kLut4:
      return kLayoutFragmentsLut4;
    case WeightFormat::kFp4:
      return kLayoutFragmentsFp4;
    case WeightFormat::kBlockE4m3:
      return kLayoutRowsBlockFp8;
    case WeightFormat::kInt8:
    case WeightFormat::kE4m3:
      break;
  }
  return kLayoutRows8Bit;
}

std::optional<Packing> packing_for(const Weight& weight, HalfType type) {
  const std::size_t n = weight.rows;
  const std::size_t k = weight.columns;
  if (weight.element == data_type_of(type)) return Packing{kLayoutRows16Bit, 2 * n * k};
  const std::optional<WeightFormat> format = narrow_format_of(weight);
  if (!format) return std::nullopt;
  return Packing{layout_of(*format), weight_data_bytes(*format, n, k),
                 weight_scale_bytes(*format, n, k, weight.group_size), has_levels(*format)};
}

bool suits_its_activations(const Weight& weight) {
  if (has_fp8_activations(weight)) return narrow_format_of(weight) == WeightFormat::kE4m3;
  if (weight.activations == ActivationFormat::kFloat8Blocks) {
    return weight.element == DataType::kFloat8E4M3;
  }
  if (weight.activations == ActivationFormat::kFloat4Blocks) return is_fp4(weight);
  return weight.activations == ActivationFormat::kUnquantized;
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
    case Activation::kSquaredRelu:
      return ActivationFunction::kSquaredRelu;
    case Activation::kSigmoid:
      return ActivationFunction::kSigmoid;
    case Activation::kIdentity:
      break;
  }
  return ActivationFunction::kIdentity;
}

std::optional<WeightFormat> narrow_format_of(const Weight& weight) {
  if (weight.element == DataType::kInt4) return WeightFormat::kInt4;
  if (weight.element == DataType::kInt8) return WeightFormat::kInt8;
  if (weight.element == DataType::kLut4) return WeightFormat::kLut4;
  if (is_fp4(weight)) return WeightFormat::kFp4;
  if (is_block_fp8(weight)) return WeightFormat::kBlockE4m3;
  if (weight.element == DataType::kFloat8E4M3) return WeightFormat::kE4m3;
  return std::nullopt;
}

NarrowWeight narrow_weight_of(const Weight& weight, const MemoryMap& memory) {
  return {.format = narrow_format_of(weight).value_or(WeightFormat{}),
          .data = memory.address(weight.data),
          .scales = memory.address(weight.scales),
          .zero_points = memory.address(weight.zero_points),
          .group_size = weight.group_size,
          .row_scales = memory.address<float>(weight.row_scales),
          .levels = table_of(weight.table)};
}

bool takes_block_fp8_input(const Weight& weight, int sm) {
  return weight.activations == ActivationFormat::kFloat8Blocks && sm == kSmWithBlockFp8 &&
         (!is_block_fp8(weight) || weight.group_size == kFp8Block);
}

void check_weight(const Weight& weight, HalfType type) {
  const auto require_weight = [&](bool holds, const auto&... fault) {
    require(holds, "weight '", weight.name, "' ", fault...);
  };
  const std::optional<Packing> packing = packing_for(weight, type);
  require_weight(packing && packing->layout == weight.layout, "holds ", name_of(weight.element),
                 " in the layout '", weight.layout, "', which the cuda target cannot read");
  const auto size_of = [](const std::optional<Constant>& array) { return array ? array->size : 0; };
  require_weight(weight.data.size == packing->data_bytes &&
                     size_of(weight.scales) == packing->scale_bytes &&
                     weight.row_scales.has_value() == packing->has_row_scales,
                 "has the wrong size for its shape");
  require_weight(!weight.zero_points || (weight.element == DataType::kInt4 &&
                                         weight.zero_points->size == packing->scale_bytes),
                 "has zero points that do not suit its shape");
  require_weight(suits_its_activations(weight),
                 "has an activation format that the cuda target lacks");
}

}  // namespace trtstack::cuda
