#pragma once

#include <cuda_runtime_api.h>

namespace trtstack::cuda::test {

// In pinned memory.
struct Spinner {
  volatile int has_started = 0;
  volatile int is_released = 0;
  volatile int gave_up = 0;
};

// Keeps the card busy until the host releases it, as a collective does until its peers come. It
// gives up after about ten seconds.
void launch_spinner(Spinner* spinner, cudaStream_t stream);

}  // namespace trtstack::cuda::test
