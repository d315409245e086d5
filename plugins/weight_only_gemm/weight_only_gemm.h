// 16-bit activations times narrow weights, which are widened in registers.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "common/gemm_problem.h"

namespace trtstack::cuda {

// 8-bit data is [n, k], with [n] float32 scales. docs/internals/layouts.md describes int4.
constexpr std::size_t int4_data_bytes(std::size_t n, std::size_t k) {
  return n * ((k + 63) / 64) * 32;
}

// The size of the scales, and also of the zero points. Both have the activations' type.
constexpr std::size_t int4_scale_bytes(std::size_t n, std::size_t k, std::size_t group_size) {
  return n * (k / group_size) * 2;
}

enum class WeightFormat : std::uint8_t { kInt4, kInt8, kE4m3 };

struct NarrowWeight {
  WeightFormat format = WeightFormat::kInt4;
  const void* data = nullptr;
  const void* scales = nullptr;
  const void* zero_points = nullptr;  // int4 only, optional
  int group_size = 0;                 // int4 only: 32, 64 or 128, and a divisor of k
};

// Throws std::invalid_argument unless the kernels can read this weight of k inputs.
void require_valid(const NarrowWeight& weight, int k);

// Throws std::invalid_argument for a shape or an alignment that it cannot take.
void weight_only_gemm(const GemmProblem& problem, const NarrowWeight& weight, cudaStream_t stream);

}  // namespace trtstack::cuda
