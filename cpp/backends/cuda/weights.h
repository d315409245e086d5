// The plan's types and weights in the kernels' terms.
#pragma once

#include <optional>

#include "activation/activation.h"
#include "common/half_type.h"
#include "runtime/engine/operands.h"
#include "weight_only_gemm/weight_only_gemm.h"

namespace trtstack::cuda {

DataType data_type_of(HalfType type);
ActivationFunction function_of(Activation activation);
// Unset for a 16-bit weight.
std::optional<WeightFormat> narrow_format_of(const Weight& weight);

// Throws std::runtime_error unless the kernels can read this weight as its plan describes it.
void check_weight(const Weight& weight, HalfType type);

}  // namespace trtstack::cuda
