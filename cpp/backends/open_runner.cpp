// Chooses the back end that an engine was built for.
#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>

#include "backends/cpu/cpu_device.h"
#include "backends/loadable.h"
#include "runtime/message.h"
#include "runtime/plan_runner.h"

namespace trtstack {
namespace {

// Back ends lie beside the program or library that holds this code.
std::filesystem::path backend_folder() {
  if (const char* folder = std::getenv("TRTSTACK_BACKEND_PATH")) return folder;
  static const char kAnchor = 0;
  Dl_info module{};
  dladdr(&kAnchor, &module);
  std::error_code unknown;
  // For a program, the name is only how it was called.
  const std::filesystem::path name = module.dli_fname != nullptr ? module.dli_fname : "";
  return (name.has_parent_path() ? name : std::filesystem::read_symlink("/proc/self/exe", unknown))
      .parent_path();
}

struct GpuBackend {
  std::string_view target;
  std::string_view name;
};

constexpr GpuBackend kGpuBackends[] = {{"cuda", "CUDA"}, {"tensorrt", "TensorRT"}};

std::unique_ptr<Device> open_gpu_device(const GpuBackend& backend, const ExecutorConfig& config) {
  const auto path =
      std::filesystem::absolute(backend_folder() / message("libtrtstack_", backend.target, ".so"));
  // Never closed: the device's code, and any exception that it throws, live in the library.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = library != nullptr ? dlsym(library, kOpenDeviceSymbol) : nullptr;
  if (symbol == nullptr) {
    throw std::runtime_error(message(
        "this engine needs the ", backend.name, " back end, which did not load (", dlerror(),
        "). `trtstack doctor` says what reinstalling with `-C cmake.define.TRTSTACK_CUDA=ON` needs "
        "on this machine. Or build the engine with `--target cpu`."));
  }
  std::unique_ptr<Device> device;
  reinterpret_cast<OpenDevice*>(symbol)(config, device);
  return device;
}

std::unique_ptr<Device> open_device(const Plan& plan, const ExecutorConfig& config) {
  const std::string& target = plan.target;
  if (target == "cpu") return cpu::open_device(config, plan.rank, plan.world_size);
  for (const GpuBackend& backend : kGpuBackends) {
    if (target == backend.target) return open_gpu_device(backend, config);
  }
  throw std::runtime_error(message("the engine's target is '", target,
                                   "'; this release runs cpu, cuda and tensorrt engines. Make one "
                                   "with `trtstack build MODEL -o DIR`."));
}

}  // namespace

std::unique_ptr<Runner> open_runner(const std::filesystem::path& engine_dir,
                                    const ExecutorConfig& config) {
  Engine engine = open_engine(engine_dir);
  std::vector<std::unique_ptr<Device>> devices;
  devices.reserve(engine.plans.size());
  for (const Plan& plan : engine.plans) devices.push_back(open_device(plan, config));
  return std::make_unique<PlanRunner>(std::move(engine), std::move(devices), config);
}

}  // namespace trtstack
