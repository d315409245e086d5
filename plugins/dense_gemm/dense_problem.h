// What dense_gemm.cpp hands to the three families of kernels. All of them add up k in one pass,
// from first to last, and finish with fma(sum * weight scale, input scale, bias). So on one card
// they give the same bits, whatever their tiles.
#pragma once

#include <cuda_runtime_api.h>

#include "common/gemm_problem.h"
#include "dense_gemm/dense_gemm.h"

namespace trtstack::cuda {

struct DenseProblem : GemmProblem {
  const void* weight = nullptr;
  bool fp8 = false;
  Fp8Scales scales;
};

using DenseLaunch = void (*)(const DenseProblem& problem, int multiprocessors, cudaStream_t);

void run_few_rows_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream);
void run_cutlass_16bit_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream);
void run_cutlass_fp8_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream);
void run_cutlass_sm80(const DenseProblem& problem, int multiprocessors, cudaStream_t stream);

}  // namespace trtstack::cuda
