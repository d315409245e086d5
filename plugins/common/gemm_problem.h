#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/half_type.h"

namespace trtstack::cuda {

// output[rows, n] = input[rows, k] * weight[n, k]^T + bias, summed in float32. A row's bits depend
// on neither `rows` nor its place among them.
//
// Pointers and the rows of input and output are aligned to 16 bytes. The weight and the bias are
// constants, which a kernel may read while its predecessor still runs.
struct GemmProblem {
  HalfType type = HalfType::kFloat16;
  int rows = 0;
  int n = 0;  // a multiple of 16
  int k = 0;  // a multiple of 32
  const void* input = nullptr;
  std::int64_t input_stride = 0;  // in elements, as is output_stride
  const float* bias = nullptr;    // [n], optional
  void* output = nullptr;
  std::int64_t output_stride = 0;
  bool float32_output = false;  // or else `type`
};

[[noreturn]] inline void throw_not_built_for(int sm) {
  throw std::runtime_error("this build has no matrix kernels for sm_" + std::to_string(sm) +
                           ": add it to TRTSTACK_CUDA_ARCHITECTURES");
}

inline void require_aligned(const void* pointer, const char* what) {
  if (pointer == nullptr || reinterpret_cast<std::uintptr_t>(pointer) % 16 != 0) {
    throw std::invalid_argument(std::string("a matrix product's ") + what +
                                " must be given, and aligned to 16 bytes");
  }
}

inline void require_valid(const GemmProblem& problem, int input_element_bytes) {
  using std::to_string;
  if (problem.rows < 0 || problem.n <= 0 || problem.n % 16 != 0 || problem.k <= 0 ||
      problem.k % 32 != 0) {
    throw std::invalid_argument(
        "a matrix product needs a multiple of 16 outputs and of 32 inputs, not " +
        to_string(problem.rows) + " rows of " + to_string(problem.n) + " outputs and " +
        to_string(problem.k) + " inputs");
  }
  const auto require_stride = [](std::int64_t stride, int width, int element_bytes) {
    if (stride < width || stride * element_bytes % 16 != 0) {
      throw std::invalid_argument("a matrix product's rows of " + to_string(width) +
                                  " cannot lie " + to_string(stride) +
                                  " apart: they must not overlap, and are aligned to 16 bytes");
    }
  };
  require_stride(problem.input_stride, problem.k, input_element_bytes);
  require_stride(problem.output_stride, problem.n, problem.float32_output ? 4 : 2);
  require_aligned(problem.input, "input");
  require_aligned(problem.output, "output");
  if (problem.bias != nullptr) require_aligned(problem.bias, "bias");
}

}  // namespace trtstack::cuda
