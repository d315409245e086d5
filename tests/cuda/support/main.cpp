#include <cuda_runtime_api.h>

#include <iostream>

#include "cpp/run_cases.h"
#include "cuda/support/cards.h"

int main(int argc, char** argv) {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status != cudaSuccess) {
    std::cout << "Skipped: there is no usable GPU (" << cudaGetErrorString(status) << ")\n";
    return trtstack::cuda::test::is_emulated() ? 1 : trtstack::test::kSkippedStatus;
  }
  doctest::Context context(argc, argv);
  return trtstack::test::run_cases(context);
}
