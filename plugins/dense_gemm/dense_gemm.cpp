#include "dense_gemm/dense_gemm.h"

#include <stdexcept>
#include <string>

#include "common/device_properties.h"
#include "common/tile_choice.h"
#include "dense_gemm/dense_problem.h"

namespace trtstack::cuda {
namespace {

// Whether CUTLASS's Hopper tiles would be half empty, or leave half the multiprocessors idle.
[[maybe_unused]] bool has_few_rows(const DenseProblem& problem, int multiprocessors) {
  return problem.rows <= 64 ||
         (problem.rows <= 256 && 2 * count_tiles(problem, 128, 128) <= multiprocessors);
}

void run(const DenseProblem& problem, cudaStream_t stream) {
  require_valid(problem, problem.fp8 ? 1 : 2);
  require_aligned(problem.weight, "weight");
  const DeviceProperties device = current_device_properties();
  if (problem.fp8 && device.sm < kFirstSmWithFp8) {
    throw std::invalid_argument("FP8 activations need sm_89 or newer, and this card is sm_" +
                                std::to_string(device.sm));
  }
  if (problem.rows == 0) return;
  if constexpr (TRTSTACK_HOPPER_KERNELS) {
    if (device.sm == 90) {
      const DenseLaunch kernels = has_few_rows(problem, device.multiprocessors) ? run_few_rows_sm90
                                  : problem.fp8 ? run_cutlass_fp8_sm90
                                                : run_cutlass_16bit_sm90;
      return kernels(problem, device.multiprocessors, stream);
    }
  }
  if constexpr (TRTSTACK_OTHERS_KERNELS) {
    return run_cutlass_sm80(problem, device.multiprocessors, stream);
  }
  throw_not_built_for(device.sm);
}

}  // namespace

void dense_gemm(const GemmProblem& problem, const void* weight, cudaStream_t stream) {
  run({problem, weight}, stream);
}

void fp8_gemm(const GemmProblem& problem, const void* weight, const Fp8Scales& scales,
              cudaStream_t stream) {
  if (problem.float32_output) throw std::invalid_argument("an FP8 product cannot write float32");
  require_aligned(scales.input, "input scales");
  require_aligned(scales.weight, "weight scales");
  run({problem, weight, true, scales}, stream);
}

}  // namespace trtstack::cuda
