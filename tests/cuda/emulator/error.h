#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace trtstack::emulator {

struct Thread;

// Keeps the emulator's own accesses from being taken for a kernel's. Library templates need it:
// the linker may have chosen a kernel file's instrumented copy of one.
class Unchecked {
 public:
  Unchecked();
  Unchecked(const Unchecked&) = delete;
  Unchecked& operator=(const Unchecked&) = delete;
  ~Unchecked();

 private:
  Thread* thread_;
};

// Thrown inside the emulator. The runtime API turns it into a status, and the text into what
// cudaGetErrorString says of that status.
struct Error : std::runtime_error {
  template <typename... Parts>
  explicit Error(cudaError_t code, const Parts&... parts)
      : std::runtime_error(join(parts...)), status(code) {}

  cudaError_t status;

 private:
  template <typename... Parts>
  static std::runtime_error join(const Parts&... parts) {
    const Unchecked unchecked;
    return std::runtime_error((std::ostringstream() << ... << parts).str());
  }
};

}  // namespace trtstack::emulator
