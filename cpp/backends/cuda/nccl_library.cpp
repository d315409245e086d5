#include "backends/cuda/nccl_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "support/message.h"

namespace trtstack::cuda {
namespace {

constexpr const char* kLibrary = "libnccl.so.2";
constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);

template <class... Parts>
[[noreturn]] void refuse(const Parts&... cause) {
  throw std::runtime_error(message("an engine of several ranks needs NCCL, ", cause...,
                                   ". Run `pip install --upgrade nvidia-nccl-cu",
                                   CUDART_VERSION / 1000, "`, or name ", kLibrary,
                                   " in TRTSTACK_NCCL_LIBRARY."));
}

std::filesystem::path choose_file() {
  const char* named = std::getenv("TRTSTACK_NCCL_LIBRARY");
  if (named != nullptr && *named != '\0') return named;
  Dl_info module{};
  if (dladdr(kLibrary, &module) == 0 || module.dli_fname == nullptr) return kLibrary;
  const auto packages = std::filesystem::path(module.dli_fname).parent_path().parent_path();
  const auto in_wheel = packages / "nvidia" / "nccl" / "lib" / kLibrary;
  std::error_code unknown;
  return in_wheel.is_absolute() && std::filesystem::exists(in_wheel, unknown) ? in_wheel : kLibrary;
}

}  // namespace

Nccl load_nccl() {
  const std::filesystem::path file = choose_file();
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) refuse("which did not load (", dlerror(), ")");
  const auto find = [&](const char* name) {
    void* symbol = dlsym(library, name);
    if (symbol == nullptr) refuse("and ", file.string(), " has no ", name);
    return symbol;
  };
#define TRTSTACK_FIND(function) reinterpret_cast<decltype(&(function))>(find(#function))
  int version = 0;
  if (TRTSTACK_FIND(ncclGetVersion)(&version) != ncclSuccess || version < kOldestVersion) {
    refuse("2.18 or newer, and ", file.string(), " is older");
  }
  return {.init_all = TRTSTACK_FIND(ncclCommInitAll),
          .destroy = TRTSTACK_FIND(ncclCommDestroy),
          .abort = TRTSTACK_FIND(ncclCommAbort),
          .async_error = TRTSTACK_FIND(ncclCommGetAsyncError),
          .error_string = TRTSTACK_FIND(ncclGetErrorString),
          .all_gather = TRTSTACK_FIND(ncclAllGather),
          .group_start = TRTSTACK_FIND(ncclGroupStart),
          .group_end = TRTSTACK_FIND(ncclGroupEnd),
          .send = TRTSTACK_FIND(ncclSend),
          .receive = TRTSTACK_FIND(ncclRecv)};
#undef TRTSTACK_FIND
}

}  // namespace trtstack::cuda
