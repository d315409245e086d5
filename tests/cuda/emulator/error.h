#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace trtstack::emulator {

// Thrown inside the emulator. The runtime API turns it into a status, and the text into what
// cudaGetErrorString says of that status.
struct Error : std::runtime_error {
  template <typename... Parts>
  explicit Error(cudaError_t code, const Parts&... parts)
      : std::runtime_error((std::ostringstream() << ... << parts).str()), status(code) {}

  cudaError_t status;
};

}  // namespace trtstack::emulator
