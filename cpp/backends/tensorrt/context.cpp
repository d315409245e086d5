#include "backends/tensorrt/context.h"

#include "backends/tensorrt/library.h"

namespace trtstack::tensorrt {

Context::Context(nvinfer1::ICudaEngine& engine, std::span<std::byte> activations)
    : context_(engine.createExecutionContext(
          nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED)) {
  check(context_ != nullptr, "creating an execution context");
  context_->setDeviceMemoryV2(activations.data(), static_cast<std::int64_t>(activations.size()));
}

void Context::enqueue(Profile profile, std::span<const Binding> bindings, cudaStream_t stream) {
  if (profile != profile_) {
    // On the steps' own stream, so that whatever it copies is ordered with them.
    check(context_->setOptimizationProfileAsync(static_cast<std::int32_t>(profile), stream),
          "switching profiles");
    profile_ = profile;
    bound_.clear();  // shapes are set after the profile
  }
  bound_.resize(bindings.size());
  for (std::size_t i = 0; i < bindings.size(); ++i) bind(bindings[i], bound_[i]);
  check(context_->enqueueV3(stream), "running a step");
}

void Context::bind(const Binding& binding, Binding& bound) {
  if (binding.rows != bound.rows) {
    const nvinfer1::Dims shape{binding.width == 0 ? 1 : 2, {binding.rows, binding.width}};
    check(context_->setInputShape(binding.name, shape), "setting an input's shape");
  }
  if (binding.address != bound.address) {
    check(context_->setTensorAddress(binding.name, const_cast<void*>(binding.address)),
          "binding a tensor");
  }
  bound = binding;
}

}  // namespace trtstack::tensorrt
