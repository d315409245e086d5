#include "backends/tensorrt/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <iostream>
#include <utility>

#include "common/device_properties.h"
#include "support/message.h"
#include "tensorrt/shell.h"

namespace trtstack::tensorrt {
namespace {

// The flavours' classes differ, so the headers decide which one this back end can drive.
#ifdef TRT_MAJOR_RTX
constexpr std::string_view kFlavour = "tensorrt_rtx";
constexpr std::string_view kLibraryStem = "libtensorrt_rtx.so.";
#else
constexpr std::string_view kFlavour = "tensorrt";
constexpr std::string_view kLibraryStem = "libnvinfer.so.";
#endif

const std::string& headers() {
  static const std::string name = message(kFlavour, " ", NV_TENSORRT_MAJOR, ".", NV_TENSORRT_MINOR);
  return name;
}

thread_local std::string first_error;

// Errors are kept for check(), since the call that logs one also fails.
class Logger final : public nvinfer1::ILogger {
  void log(Severity severity, const char* text) noexcept override {
    if (severity == Severity::kWARNING) std::cerr << message("TensorRT: ", text, '\n');
    if (severity <= Severity::kERROR && first_error.empty()) first_error = text;
  }
};

class Library {
 public:
  // Never closed: TensorRT keeps state for the life of the process.
  Library() {
    const char* chosen = std::getenv("TRTSTACK_TENSORRT_LIBRARY");
    name_ = chosen != nullptr ? chosen : message(kLibraryStem, NV_TENSORRT_MAJOR);
    handle_ = dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    throw std::runtime_error(message(
        "this engine needs TensorRT, which did not load (", dlerror(), "). Install ", kFlavour, " ",
        NV_TENSORRT_MAJOR, " with pip, or put its library's path in TRTSTACK_TENSORRT_LIBRARY."));
  }

  std::string version() const {
    const auto part = [&](const char* name) { return function<std::int32_t() noexcept>(name)(); };
    return message(part("getInferLibMajorVersion"), ".", part("getInferLibMinorVersion"), ".",
                   part("getInferLibPatchVersion"));
  }

  // What nvinfer1::createInferRuntime() does where the library is linked.
  nvinfer1::IRuntime* create_runtime(nvinfer1::ILogger& logger) const {
    auto* create = function<decltype(createInferRuntime_INTERNAL)>("createInferRuntime_INTERNAL");
    return static_cast<nvinfer1::IRuntime*>(create(&logger, NV_TENSORRT_VERSION));
  }

 private:
  template <class Function>
  Function* function(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) throw std::runtime_error(message(name_, " is not TensorRT's library"));
    return reinterpret_cast<Function*>(symbol);
  }

  std::string name_;
  void* handle_;
};

[[noreturn]] void refuse(const TensorRtEngine& engine, const std::string& built_for,
                         const std::string& but) {
  throw std::runtime_error(message("this engine was built for ", built_for, ", but ", but,
                                   ". Rebuild it here: ", engine.rebuild_command));
}

void register_plugins(nvinfer1::IPluginRegistry& registry) {
  for (nvinfer1::IPluginCreatorInterface* creator : creators()) {
    const char* name = static_cast<nvinfer1::IPluginCreatorV3One*>(creator)->getPluginName();
    // The registry's parent has them if this process has loaded our library as a plugin library.
    if (registry.getCreator(name, TRTSTACK_PLUGIN_VERSION, TRTSTACK_PLUGIN_NAMESPACE) == nullptr) {
      first_error.clear();  // it logs a creator that it lacks
      check(registry.registerCreator(*creator, TRTSTACK_PLUGIN_NAMESPACE), "registering a plugin");
    }
  }
}

}  // namespace

std::unique_ptr<nvinfer1::IRuntime> make_runtime_for(const TensorRtEngine& engine) {
  if (engine.flavour != kFlavour || !engine.version.starts_with(message(NV_TENSORRT_MAJOR, "."))) {
    const std::string built_for = message(engine.flavour, " ", engine.version);
    throw std::runtime_error(message(
        "this engine was built for ", built_for,
        ", but trtstack was compiled against the headers of ", headers(),
        ". Reinstall trtstack with TensorRT_ROOT naming those of ", built_for, ". Or install ",
        kFlavour, " ", NV_TENSORRT_MAJOR, ", then rebuild the engine: ", engine.rebuild_command));
  }
  if (const int sm = cuda::current_device_properties().sm; sm != engine.sm) {
    refuse(engine, message("sm_", engine.sm), message("the GPU is sm_", sm));
  }
  const Library library;
  if (const std::string version = library.version(); version != engine.version) {
    refuse(engine, message(kFlavour, " ", engine.version), message(version, " is installed"));
  }

  static Logger logger;  // TensorRT wants the same one for all of its objects
  std::unique_ptr<nvinfer1::IRuntime> runtime(library.create_runtime(logger));
  check(runtime != nullptr, "starting");
  register_plugins(runtime->getPluginRegistry());
  return runtime;
}

// For trtstack_machine/tensorrt_install.py.
extern "C" [[gnu::visibility("default")]] const char* trtstack_tensorrt_headers() {
  return headers().c_str();
}

void check(bool succeeded, std::string_view what) {
  std::string cause = take_plugin_error();
  if (std::string logged = std::exchange(first_error, {}); cause.empty()) cause = std::move(logged);
  if (succeeded) return;
  throw std::runtime_error(
      message("TensorRT failed while ", what, ": ", cause.empty() ? "it gave no reason" : cause));
}

}  // namespace trtstack::tensorrt
