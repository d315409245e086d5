// What TensorRT-RTX adds: kernels that are compiled for each shape as it comes, and their cache.
#include <set>
#include <sstream>

#include "network.h"
#include "support/message.h"
#include "unimplemented.h"

#ifdef TRT_MAJOR_RTX

namespace trtstack::stand_in {
namespace {

using Specialization = trt::DynamicShapesKernelSpecializationStrategy;

class Bytes final : public trt::IHostMemory, trt::UnimplementedVHostMemory {
 public:
  explicit Bytes(std::string text) : text_(std::move(text)) { mImpl = this; }

  void* data() const noexcept override { return text_.data(); }
  std::size_t size() const noexcept override { return text_.size(); }

 private:
  mutable std::string text_;
};

// Serialized, it is the word "kernels" and the numbers of tokens that it has them for.
class Cache final : public trt::IRuntimeCache, trt::UnimplementedVRuntimeCache {
 public:
  Cache() { mImpl = this; }

  trt::IHostMemory* serialize() const noexcept override {
    std::string text = "kernels";
    for (const std::int64_t tokens : compiled) text += message(" ", tokens);
    return new Bytes(text);
  }

  bool deserialize(const void* blob, std::size_t size) noexcept override {
    std::istringstream text(std::string(static_cast<const char*>(blob), size));
    if (std::string word; !(text >> word) || word != "kernels") return false;
    for (std::int64_t tokens = 0; text >> tokens;) compiled.insert(tokens);
    return true;
  }

  mutable std::set<std::int64_t> compiled;
};

class Config final : public trt::IRuntimeConfig, trt::UnimplementedVRuntimeConfig {
 public:
  Config() { mImpl = this; }

  void setExecutionContextAllocationStrategy(
      trt::ExecutionContextAllocationStrategy chosen) noexcept override {
    allocation = chosen;
  }
  trt::ExecutionContextAllocationStrategy getExecutionContextAllocationStrategy()
      const noexcept override {
    return allocation;
  }
  void setDynamicShapesKernelSpecializationStrategy(Specialization chosen) noexcept override {
    specialization = chosen;
  }
  trt::IRuntimeCache* createRuntimeCache() const noexcept override { return new Cache; }
  bool setRuntimeCache(const trt::IRuntimeCache& chosen) noexcept override {
    cache = static_cast<const Cache*>(&chosen);
    return true;
  }

  trt::ExecutionContextAllocationStrategy allocation =
      trt::ExecutionContextAllocationStrategy::kSTATIC;
  Specialization specialization = Specialization::kLAZY;
  const Cache* cache = nullptr;
};

}  // namespace

trt::IRuntimeConfig* make_runtime_config() { return new Config; }

Specialize specializer_of(const trt::IRuntimeConfig& config, trt::ILogger& logger) {
  return [&own = static_cast<const Config&>(config), &logger](std::int64_t tokens, bool capturing) {
    const bool eager = own.specialization == Specialization::kEAGER;
    require(eager || !capturing, "the graph would keep the fallback kernels");
    if (own.cache != nullptr && !own.cache->compiled.insert(tokens).second) return;
    const std::string text = message(eager ? "waiting" : "not waiting", " to compile for ", tokens);
    logger.log(trt::ILogger::Severity::kWARNING, text.c_str());
  };
}

}  // namespace trtstack::stand_in

#endif
