#include "backends/tensorrt/context_factory.h"

#include <fstream>
#include <iterator>
#include <stdexcept>

#include "backends/tensorrt/library.h"
#include "common/device_properties.h"
#include "support/cache_folder.h"
#include "support/message.h"

namespace trtstack::tensorrt {
namespace {

constexpr auto kOurMemory = nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED;

std::unique_ptr<nvinfer1::IExecutionContext> checked(nvinfer1::IExecutionContext* context) {
  check(context != nullptr, "creating an execution context");
  return std::unique_ptr<nvinfer1::IExecutionContext>(context);
}

}  // namespace

#ifdef TRT_MAJOR_RTX

namespace {

namespace fs = std::filesystem;
using Specialization = nvinfer1::DynamicShapesKernelSpecializationStrategy;

// TensorRT-RTX takes only a cache of its own version and of the same model of card.
fs::path kernels_file_for(const TensorRtEngine& built) {
  const fs::path folder = open_cache_folder("tensorrt");
  if (folder.empty()) return {};
  return folder / message("kernels-", built.version, "-sm", built.sm, "x",
                          cuda::current_device_properties().multiprocessors);
}

std::unique_ptr<nvinfer1::IRuntimeConfig> make_config(nvinfer1::ICudaEngine& engine,
                                                      Specialization specialization) {
  std::unique_ptr<nvinfer1::IRuntimeConfig> config(engine.createRuntimeConfig());
  check(config != nullptr, "creating a runtime config");
  config->setExecutionContextAllocationStrategy(kOurMemory);
  config->setDynamicShapesKernelSpecializationStrategy(specialization);
  return config;
}

}  // namespace

// A graph keeps the kernels that it captured, so they must be the specialized ones. Other steps
// have any number of tokens, and must not wait for a compiler at each new one.
ContextFactory::ContextFactory(nvinfer1::ICudaEngine& engine, const TensorRtEngine& built)
    : engine_(engine),
      rebuild_command_(built.rebuild_command),
      kernels_file_(kernels_file_for(built)),
      for_any_step_(make_config(engine, Specialization::kLAZY)),
      for_one_graph_(make_config(engine, Specialization::kEAGER)),
      kernels_(for_any_step_->createRuntimeCache()) {
  check(kernels_ != nullptr, "creating a runtime cache");
  if (std::error_code absent; fs::is_regular_file(kernels_file_, absent)) {
    std::ifstream file(kernels_file_, std::ios::binary);
    const std::string saved(std::istreambuf_iterator<char>(file), {});
    kernels_->deserialize(saved.data(), saved.size());  // a damaged or foreign one leaves it empty
  }
  check(for_any_step_->setRuntimeCache(*kernels_) && for_one_graph_->setRuntimeCache(*kernels_),
        "setting a runtime cache");
}

std::unique_ptr<nvinfer1::IExecutionContext> ContextFactory::make(Use use) {
  const auto& config = use == Use::kOneGraph ? for_one_graph_ : for_any_step_;
  return checked(engine_.createExecutionContext(config.get()));
}

void ContextFactory::require_capturable(const nvinfer1::IExecutionContext& context,
                                        cudaStream_t stream) const {
  if (context.isStreamCapturable(stream)) return;
  throw std::runtime_error(
      message("this engine allocates memory as it runs, so TensorRT-RTX cannot put it in a CUDA "
              "graph. Rebuild it here: ",
              rebuild_command_));
}

void ContextFactory::save_kernels() const noexcept {
  if (kernels_file_.empty()) return;
  const std::unique_ptr<nvinfer1::IHostMemory> bytes(kernels_->serialize());
  if (bytes == nullptr) return;
  write_cache_file(kernels_file_, {static_cast<const char*>(bytes->data()), bytes->size()});
}

#else

ContextFactory::ContextFactory(nvinfer1::ICudaEngine& engine, const TensorRtEngine& /*built*/)
    : engine_(engine) {}

std::unique_ptr<nvinfer1::IExecutionContext> ContextFactory::make(Use /*use*/) {
  return checked(engine_.createExecutionContext(kOurMemory));
}

// Full TensorRT has compiled everything, and planned its memory, by the end of the build.
void ContextFactory::require_capturable(const nvinfer1::IExecutionContext& /*context*/,
                                        cudaStream_t /*stream*/) const {}
void ContextFactory::save_kernels() const noexcept {}

#endif

}  // namespace trtstack::tensorrt
