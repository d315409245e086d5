// The IPluginV3 that all our plugins are. It passes TensorRT's questions to c_api.h, and its
// enqueue() to a launcher, which each operation has in a shell.cpp beside its kernel.
#pragma once

#include <NvInferRuntime.h>

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/half_type.h"
#include "tensorrt/contract.h"

namespace trtstack::tensorrt {

// Inputs and outputs are in the contract's order, and have its shapes.
struct Call {
  const nvinfer1::PluginTensorDesc* descriptions;  // of the inputs
  const void* const* inputs;
  void* const* outputs;
  void* workspace;
  std::size_t workspace_bytes;
  cudaStream_t stream;

  int rows(int input) const { return static_cast<int>(descriptions[input].dims.d[0]); }
  template <class T>
  const T* input(int index) const {
    return static_cast<const T*>(inputs[index]);
  }
};

// Both may throw. A launcher is made once the engine is on a card.
using Launcher = std::function<void(const Call&)>;
using MakeLauncher = Launcher(const Fields& fields);

MakeLauncher paged_attention_launcher, rope_table_launcher, weight_only_gemm_launcher,
    embedding_launcher, qk_norm_launcher, experts_launcher, all_reduce_launcher;

inline cuda::HalfType half_type_of(const Fields& fields) {
  return fields.flag("bfloat16") ? cuda::HalfType::kBFloat16 : cuda::HalfType::kFloat16;
}

// One for each operation. They live as long as the library.
std::span<nvinfer1::IPluginCreatorInterface* const> creators();

// TensorRT takes only a status from a plugin. This is the cause of this thread's latest failure,
// which is forgotten once taken.
std::string take_plugin_error();

}  // namespace trtstack::tensorrt
