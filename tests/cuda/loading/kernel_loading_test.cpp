#include "backends/cuda/kernel_loading.h"

#include <cuda.h>
#include <doctest/doctest.h>

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "backends/cuda/handles.h"
#include "collective/combine.h"
#include "cuda/loading/spinner.h"
#include "cuda/support/device_array.h"

namespace trtstack::cuda::test {
namespace {

template <class Function>
Function* find_in_driver(const char* name) {
  constexpr unsigned kVersion = 12040;  // the first that can tell what is loaded
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault, nullptr),
        name);
  REQUIRE(function != nullptr);
  return reinterpret_cast<Function*>(function);
}

#define IN_DRIVER(name, ...) \
  REQUIRE(find_in_driver<decltype(name)>(#name)(__VA_ARGS__) == CUDA_SUCCESS)

std::vector<CUfunction> functions_of(CUmodule module) {
  unsigned count = 0;
  IN_DRIVER(cuModuleGetFunctionCount, &count, module);
  std::vector<CUfunction> functions(count);
  IN_DRIVER(cuModuleEnumerateFunctions, functions.data(), count, module);
  return functions;
}

TEST_CASE("a kernel's first launch does not wait for a card that is busy") {
  constexpr std::uint16_t kOne = 0x3C00;
  constexpr std::uint16_t kTwo = 0x4000;
  load_kernels();
  const DeviceArray<std::uint16_t> parts(std::vector<std::uint16_t>(16, kOne)), sums(8);
  const Stream busy = make_stream();
  const Stream other = make_stream();
  void* pinned = nullptr;
  check(cudaMallocHost(&pinned, sizeof(Spinner)), "allocating");
  const Handle<void*, cudaFreeHost> owner(pinned);
  auto* spinner = new (pinned) Spinner;

  launch_spinner(spinner, busy.get());
  while (spinner->has_started == 0 && cudaStreamQuery(busy.get()) == cudaErrorNotReady) {
  }
  launch_sum_ranks(HalfType::kFloat16, parts.data(), 2, 8, sums.data(), other.get());
  spinner->is_released = 1;
  CHECK(sums.download() == std::vector<std::uint16_t>(8, kTwo));
  CHECK((spinner->has_started == 1 && spinner->gave_up == 0));
}

// Asking for a kernel's module loads that kernel, so each module is judged at its first one.
TEST_CASE("the driver finds every function of every module loaded") {
  load_kernels();
  CHECK(cudaGetLastError() == cudaSuccess);
  std::set<CUmodule> modules;
  std::size_t judged = 0;
  for (const void* kernel : linked_kernels()) {
    cudaFunction_t first = nullptr;
    if (cudaGetFuncBySymbol(&first, kernel) != cudaSuccess) continue;  // it is for other cards
    CUmodule module = nullptr;
    IN_DRIVER(cuFuncGetModule, &module, first);
    if (!modules.insert(module).second) continue;
    for (CUfunction function : functions_of(module)) {
      const char* name = "";
      CUfunctionLoadingState state{};
      IN_DRIVER(cuFuncIsLoaded, &state, function);
      IN_DRIVER(cuFuncGetName, &name, function);
      CHECK_MESSAGE(state == CU_FUNCTION_LOADING_STATE_LOADED, std::string(name));
      ++judged;
    }
  }
  cudaGetLastError();
  CHECK(judged > modules.size());
}

}  // namespace
}  // namespace trtstack::cuda::test
