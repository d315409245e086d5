// One rank's plan, placed on its device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/ranks/device.h"

namespace trtstack {

// Used and destroyed on the rank's own thread, while the other ranks do the same.
class Rank {
 public:
  // The references outlive this.
  Rank(const Plan& plan, const StepLimits& limits, std::unique_ptr<Device> device)
      : plan_(plan), limits_(limits), device_(std::move(device)) {}

  // Loads the weights and binds the kernels, with pools of no blocks. It is no part of the
  // constructor, since a device that fails must not be closed before the other ranks have heard.
  void load(const Engine& engine, RankGroup& group);
  // Replaces the pools. `num_blocks` has an entry for each KV group.
  void place_kv_pools(std::span<const std::int32_t> num_blocks);
  void submit(const Batch& batch) { device_->submit(batch, kernels_); }

  Device& device() const { return *device_; }
  std::size_t block_bytes(std::size_t group) const;

 private:
  void place_activations(std::span<const Plan> plans);
  void allocate_kv_pools(std::span<const std::int32_t> num_blocks);

  // Each member may refer to those above it.
  const Plan& plan_;
  const StepLimits& limits_;
  std::unique_ptr<Device> device_;
  DeviceBuffer arena_;
  DeviceBuffer logits_;
  std::vector<DeviceBuffer> kv_pools_;
  MemoryMap memory_;
  std::vector<Kernel> kernels_;
};

}  // namespace trtstack
