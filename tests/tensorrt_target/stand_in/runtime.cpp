// The stand-in's entry points, runtime, plugin registry and engine.
#include <cstdlib>
#include <iostream>

#include "network.h"
#include "unimplemented.h"

void nvinfer1::unimplemented(const char* method) {
  std::cerr << "the stand-in for TensorRT lacks " << method << '\n';
  std::abort();
}

namespace trtstack::stand_in {
namespace {

constexpr auto kUserManaged = trt::ExecutionContextAllocationStrategy::kUSER_MANAGED;

class Engine final : public trt::ICudaEngine, trt::UnimplementedVCudaEngine {
 public:
  Engine(std::span<const std::byte> serialized, trt::IPluginRegistry& registry,
         trt::ILogger& logger)
      : network_(serialized, registry), logger_(logger) {
    mImpl = this;
  }

#ifdef TRT_MAJOR_RTX
  trt::IRuntimeConfig* createRuntimeConfig() noexcept override { return make_runtime_config(); }

  trt::IExecutionContext* createExecutionContextWithRuntimeConfig(
      trt::IRuntimeConfig* config) noexcept override {
    if (config->getExecutionContextAllocationStrategy() != kUserManaged) return nullptr;
    return make_context(network_, logger_, specializer_of(*config, logger_));
  }
#else
  trt::IExecutionContext* createExecutionContext(
      trt::ExecutionContextAllocationStrategy strategy) noexcept override {
    return strategy == kUserManaged ? make_context(network_, logger_, {}) : nullptr;
  }
#endif

  std::int64_t getDeviceMemorySizeV2() const noexcept override {
    return static_cast<std::int64_t>(network_.device_memory_bytes);
  }

  trt::Dims getTensorShape(const char* name) const noexcept override {
    const auto found = network_.values.find(name);
    if (found == network_.values.end()) return {-1, {}};
    return {found->second.rank, {-1, found->second.width}};
  }

 private:
  Network network_;
  trt::ILogger& logger_;
};

class Registry final : public trt::UnimplementedIPluginRegistry {
 public:
  bool registerCreator(trt::IPluginCreatorInterface& creator, const char* space) noexcept override {
    const auto& named = static_cast<trt::IPluginCreatorV3One&>(creator);
    const Key key{named.getPluginName(), named.getPluginVersion(), space};
    return creators_.emplace(key, &creator).second;
  }

  trt::IPluginCreatorInterface* getCreator(const char* name, const char* version,
                                           const char* space) noexcept override {
    const auto found = creators_.find({name, version, space});
    return found == creators_.end() ? nullptr : found->second;
  }

 private:
  using Key = std::array<std::string, 3>;
  std::map<Key, trt::IPluginCreatorInterface*> creators_;
};

class Runtime final : public trt::IRuntime, trt::UnimplementedVRuntime {
 public:
  explicit Runtime(trt::ILogger& logger) : logger_(logger) { mImpl = this; }

  trt::IPluginRegistry& getPluginRegistry() noexcept override { return registry_; }

  trt::ICudaEngine* deserializeCudaEngine(const void* blob, std::size_t size) noexcept override {
    trt::ICudaEngine* engine = nullptr;
    succeeds(logger_, [&] {
      engine = new Engine({static_cast<const std::byte*>(blob), size}, registry_, logger_);
    });
    return engine;
  }

 private:
  trt::ILogger& logger_;
  Registry registry_;
};

}  // namespace
}  // namespace trtstack::stand_in

extern "C" {

// serialize.py gives its engines this version.
TRTSTACK_API std::int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
TRTSTACK_API std::int32_t getInferLibMinorVersion() noexcept { return 99; }
TRTSTACK_API std::int32_t getInferLibPatchVersion() noexcept { return 0; }

TRTSTACK_API void* createInferRuntime_INTERNAL(void* logger, std::int32_t /*version*/) noexcept {
  nvinfer1::IRuntime* runtime =
      new trtstack::stand_in::Runtime(*static_cast<nvinfer1::ILogger*>(logger));
  return runtime;
}
}
