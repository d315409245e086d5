#include "backends/tensorrt/context.h"

#include "backends/tensorrt/library.h"

namespace trtstack::tensorrt {

Context::Context(ContextFactory& factory, Use use, std::span<std::byte> activations)
    : factory_(factory), use_(use), context_(factory.make(use)) {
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
  bool reshaped = false;
  for (std::size_t i = 0; i < bindings.size(); ++i) reshaped |= bind(bindings[i], bound_[i]);
  if (reshaped && use_ == Use::kOneGraph) factory_.require_capturable(*context_, stream);
  check(context_->enqueueV3(stream), "running a step");
}

bool Context::bind(const Binding& binding, Binding& bound) {
  const bool reshaped = binding.rows != bound.rows;
  if (reshaped) {
    const nvinfer1::Dims shape{binding.width == 0 ? 1 : 2, {binding.rows, binding.width}};
    check(context_->setInputShape(binding.name, shape), "setting an input's shape");
  }
  if (binding.address != bound.address) {
    check(context_->setTensorAddress(binding.name, const_cast<void*>(binding.address)),
          "binding a tensor");
  }
  bound = binding;
  return reshaped;
}

}  // namespace trtstack::tensorrt
