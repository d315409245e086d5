// An engine's vision tower, placed on a device of its own beside rank 0's.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/ranks/device.h"

namespace trtstack {

// It has its own arena, so an image can be left between any two operations while steps run.
class TowerRunner {
 public:
  // `constants` are rank 0's, on the same processor. They and the engine outlive this.
  TowerRunner(const Engine& engine, const StepLimits& decoder_limits, const std::byte* constants,
              std::unique_ptr<Device> device);

  const TowerInfo& info() const { return info_; }
  MemoryUsage memory_usage() const { return device_->memory_usage(); }

  // See Runner.
  void begin(const Image& image);
  std::optional<std::vector<float>> advance(double& turn);

 private:
  std::vector<float> read_features();

  // Each member may refer to those above it.
  const Plan& plan_;
  TowerInfo info_;
  double step_work_;
  std::vector<float> table_;  // a copy, since a GPU engine's file may change once it is loaded
  std::unique_ptr<Device> device_;
  DeviceBuffer arena_;
  MemoryMap memory_;
  std::vector<Kernel> kernels_;

  Batch batch_;
  std::size_t next_ = 0;  // of the kernels
};

}  // namespace trtstack
