// The runner of every target. To it, a TensorRT engine is a plan of one kernel.
#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/runner.h"

namespace trtstack {

// Settles the limits, places the plan's memory on a device, and gives the KV pools what is left.
class PlanRunner final : public Runner {
 public:
  PlanRunner(Engine engine, std::unique_ptr<Device> device, const ExecutorConfig& config);

  const RunnerInfo& info() const override { return info_; }
  MemoryUsage memory_usage() const override { return device_->memory_usage(); }
  void submit(const Batch& batch) override { device_->submit(batch, kernels_); }
  StepResult collect() override { return device_->collect(); }

 private:
  void place_activations();
  void place_kv_pools(std::int32_t num_blocks);
  std::int32_t choose_num_blocks(const KvCacheConfig& config) const;
  std::int32_t choose_max_seq_len(std::int32_t num_blocks, const ExecutorConfig& config) const;

  // Each member may refer to those above it.
  Engine engine_;
  StepLimits limits_;
  std::unique_ptr<Device> device_;
  DeviceBuffer arena_;
  DeviceBuffer logits_;
  std::vector<DeviceBuffer> kv_pools_;
  MemoryMap memory_;
  std::vector<Kernel> kernels_;
  RunnerInfo info_;
};

}  // namespace trtstack
