// The real libnccl loads without a GPU.
#include "backends/cuda/nccl_library.h"

#include <doctest/doctest.h>

#include <cstdlib>
#include <string>

namespace trtstack::cuda {
namespace {

Nccl load_from(const char* file) {
  setenv("TRTSTACK_NCCL_LIBRARY", file, 1);
  return load_nccl();
}

TEST_CASE("NVIDIA's library has every function that we call") {
  const Nccl nccl = load_from(TRTSTACK_NCCL_FILE);
  CHECK(std::string(nccl.error_string(ncclInvalidUsage)).starts_with("invalid usage"));
}

TEST_CASE("a missing or wrong library is explained") {
  CHECK_THROWS_WITH(load_from("/nowhere/libnccl.so.2"),
                    doctest::Contains("pip install --upgrade nvidia-nccl"));
  CHECK_THROWS_WITH(load_from("libm.so.6"), doctest::Contains("libm.so.6 has no ncclGetVersion"));
}

}  // namespace
}  // namespace trtstack::cuda
