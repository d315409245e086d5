// Makes execution contexts. Here alone do the flavours differ: TensorRT-RTX compiles its kernels as
// an engine runs.
#pragma once

#include <NvInferRuntime.h>

#include <filesystem>
#include <memory>

#include "runtime/engine/plan.h"

namespace trtstack::tensorrt {

enum class Use : std::uint8_t { kAnyStep, kOneGraph };

class ContextFactory {
 public:
  // `engine` outlives this, and this outlives its contexts.
  ContextFactory(nvinfer1::ICudaEngine& engine, const TensorRtEngine& built);

  // The caller gives it its activation memory.
  std::unique_ptr<nvinfer1::IExecutionContext> make(Use use);

  // Throws std::runtime_error unless an enqueue with the context's present shapes can be captured.
  void require_capturable(const nvinfer1::IExecutionContext& context, cudaStream_t stream) const;

  // For later starts. A cache only saves time, so one that cannot be written is done without.
  void save_kernels() const noexcept;

 private:
  nvinfer1::ICudaEngine& engine_;
#ifdef TRT_MAJOR_RTX
  std::string rebuild_command_;
  std::filesystem::path kernels_file_;  // empty if the user has no cache folder
  std::unique_ptr<nvinfer1::IRuntimeConfig> for_any_step_;
  std::unique_ptr<nvinfer1::IRuntimeConfig> for_one_graph_;
  std::unique_ptr<nvinfer1::IRuntimeCache> kernels_;  // both configs refer to it
#endif
};

}  // namespace trtstack::tensorrt
