#include "dense_gemm/cutlass_launcher_sm90.cuh"

namespace trtstack::cuda {

void run_cutlass_fp8_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  sm90::run_fp8<sm90::Launcher>(problem, multiprocessors, stream);
}

}  // namespace trtstack::cuda
