#include "dense_gemm/cutlass_launcher_sm90.cuh"

namespace trtstack::cuda {

void run_cutlass_16bit_sm90(const DenseProblem& problem, int multiprocessors, cudaStream_t stream) {
  sm90::run_16bit<sm90::Launcher>(problem, multiprocessors, stream);
}

}  // namespace trtstack::cuda
