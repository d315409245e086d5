// The GPU targets' packings and formats of a weight. docs/internals/layouts.md describes them.
#pragma once

#include <string_view>

#include "runtime/engine/operands.h"

namespace trtstack {

inline constexpr std::string_view kLayoutRows16Bit = "cuda_rows_16bit_v1";
inline constexpr std::string_view kLayoutRows8Bit = "cuda_rows_8bit_v1";
inline constexpr std::string_view kLayoutFragmentsInt4 = "cuda_fragments_int4_v1";

inline bool has_fp8_activations(const Weight& weight) {
  return weight.activations == ActivationFormat::kFloat8Rows ||
         weight.activations == ActivationFormat::kFloat8Static;
}

}  // namespace trtstack
