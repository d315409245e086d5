#pragma once

#include <NvInferRuntime.h>

#include <memory>
#include <span>
#include <vector>

#include "backends/tensorrt/context_factory.h"
#include "backends/tensorrt/library.h"

namespace trtstack::tensorrt {

// The engine's optimization profiles, in the builder's order.
enum class Profile : std::uint8_t { kPrefill, kDecode };

// Where one of the engine's inputs or outputs is, for one step.
struct Binding {
  const char* name = nullptr;
  const void* address = nullptr;  // on the device, aligned to 256 bytes
  std::int64_t rows = 0;          // 0 for an output, whose shape TensorRT works out
  std::int64_t width = 0;         // 0 for a vector
};

// An execution context that tells TensorRT only what has changed. A change makes the next enqueue
// update resources, which a graph capture does not allow; an enqueue with none can be captured.
class Context {
 public:
  // `factory` and `activations` outlive this. Contexts that run on one stream may share them.
  Context(ContextFactory& factory, Use use, std::span<std::byte> activations)
      : factory_(factory), use_(use), context_(factory.make(use)) {
    context_->setDeviceMemoryV2(activations.data(), static_cast<std::int64_t>(activations.size()));
  }

  // Each call lists the same names in the same order.
  void enqueue(Profile profile, std::span<const Binding> bindings, cudaStream_t stream) {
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

 private:
  // Returns whether the shape has changed.
  bool bind(const Binding& binding, Binding& bound) {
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

  const ContextFactory& factory_;
  Use use_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  Profile profile_ = Profile::kPrefill;  // a new context has the first
  std::vector<Binding> bound_;
};

}  // namespace trtstack::tensorrt
