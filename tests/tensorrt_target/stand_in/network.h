// A stand-in for TensorRT's run-time library, on the CUDA emulator. Its "serialized engine" is the
// exported ONNX graph, as serialize.py writes it. It computes TensorRT's own layers on the host,
// calls the real plugins for ours, and refuses what TensorRT's headers forbid.
#pragma once

#include <NvInferRuntime.h>

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorrt/contract.h"

namespace trtstack::stand_in {

namespace trt = nvinfer1;
using tensorrt::require;

inline constexpr std::size_t kTensorAlignment = 256;

struct Value {
  enum class Kind : std::uint8_t { kInput, kOutput, kConstant, kActivation };

  Kind kind = Kind::kActivation;
  trt::DataType type = trt::DataType::kFLOAT;
  int rank = 0;
  std::string dimension;   // the name of the number of rows, unless that is fixed
  std::int64_t rows = 1;   // where it is fixed
  std::int64_t width = 1;  // 1 for a scalar or a vector
  std::size_t offset = 0;  // among the constants, or the activations
};

struct Node {
  std::string op;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, std::int64_t> integers;
  std::unique_ptr<trt::IPluginV3> plugin;  // as deserialization leaves it
};

// The least, usual and most of each named dimension.
using Profile = std::map<std::string, std::array<std::int64_t, 3>>;

struct Network {
  Network(std::span<const std::byte> serialized, trt::IPluginRegistry& registry);

  std::map<std::string, Value> values;
  std::vector<Node> nodes;
  std::vector<Profile> profiles;
  std::shared_ptr<std::byte> constants;  // on the device
  std::size_t workspace_offset = 0;      // after the activations
  std::size_t device_memory_bytes = 0;
  bool allocates_as_it_runs = false;
};

// A value during one enqueue.
struct Tensor {
  trt::DataType type;
  std::int64_t rows;
  std::int64_t width;
  std::byte* data;

  std::size_t bytes() const;
};

// For the emulator's queue: computes one of TensorRT's own layers.
void run_layer(const Node& node, const std::vector<Tensor>& inputs, const Tensor& output);

// Called at each enqueue. It stands for TensorRT-RTX's compiler, and throws where that would leave
// a graph with the wrong kernels.
using Specialize = std::function<void(std::int64_t tokens, bool capturing)>;

trt::IExecutionContext* make_context(const Network& network, trt::ILogger& logger,
                                     Specialize specialize);

#ifdef TRT_MAJOR_RTX
trt::IRuntimeConfig* make_runtime_config();
Specialize specializer_of(const trt::IRuntimeConfig& config, trt::ILogger& logger);
#endif

template <class Capability>
Capability& capability(trt::IPluginV3& plugin, trt::PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin.getCapabilityInterface(type));
}

// TensorRT logs the cause, and returns false.
template <class Work>
bool succeeds(trt::ILogger& logger, const Work& work) noexcept {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    logger.log(trt::ILogger::Severity::kERROR, error.what());
    return false;
  }
}

}  // namespace trtstack::stand_in
