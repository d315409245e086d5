#include "common/check.h"
#include "cuda/loading/spinner.h"

namespace trtstack::cuda::test {
namespace {

constexpr long long kLongestCycles = 20'000'000'000;

__global__ void spin(Spinner* spinner) {
  spinner->has_started = 1;
  __threadfence_system();
  const long long start = clock64();
  while (spinner->is_released == 0) {
    if (clock64() - start < kLongestCycles) continue;
    spinner->gave_up = 1;
    return;
  }
}

}  // namespace

void launch_spinner(Spinner* spinner, cudaStream_t stream) {
  spin<<<1, 1, 0, stream>>>(spinner);
  check(cudaGetLastError(), "launching the spinner");
}

}  // namespace trtstack::cuda::test
