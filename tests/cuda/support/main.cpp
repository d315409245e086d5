#define DOCTEST_CONFIG_IMPLEMENT
#include <cuda_runtime_api.h>
#include <doctest/doctest.h>

#include <iostream>

#include "cuda/support/cards.h"

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status != cudaSuccess) {
    std::cout << "Skipped: there is no usable GPU (" << cudaGetErrorString(status) << ")\n";
    return trtstack::cuda::test::is_emulated() ? 1 : kSkipped;
  }
  return doctest::Context(argc, argv).run();
}
