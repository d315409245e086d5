#pragma once

#include <NvInferRuntime.h>

#include <memory>
#include <span>
#include <vector>

#include "backends/tensorrt/context_factory.h"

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
  Context(ContextFactory& factory, Use use, std::span<std::byte> activations);

  // Each call lists the same names in the same order.
  void enqueue(Profile profile, std::span<const Binding> bindings, cudaStream_t stream);

 private:
  // Returns whether the shape has changed.
  bool bind(const Binding& binding, Binding& bound);

  const ContextFactory& factory_;
  Use use_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
  Profile profile_ = Profile::kPrefill;  // a new context has the first
  std::vector<Binding> bound_;
};

}  // namespace trtstack::tensorrt
