// The ids of the GPU targets' packings of a weight. docs/cuda-target.md describes them.
#pragma once

#include <string_view>

namespace trtstack {

inline constexpr std::string_view kLayoutRows16Bit = "cuda_rows_16bit_v1";
inline constexpr std::string_view kLayoutRows8Bit = "cuda_rows_8bit_v1";
inline constexpr std::string_view kLayoutFragmentsInt4 = "cuda_fragments_int4_v1";

}  // namespace trtstack
