// One rank's plan, placed on its device.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/ranks/collective.h"
#include "runtime/ranks/device.h"
#include "runtime/ranks/step_sizing.h"
#include "support/message.h"

namespace trtstack {

// Used and destroyed on the rank's own thread, while the other ranks do the same.
class Rank {
 public:
  // The references outlive this.
  Rank(const Plan& plan, const StepLimits& limits, std::unique_ptr<Device> device)
      : plan_(plan), limits_(limits), device_(std::move(device)) {}

  // Loads the weights and binds the kernels, with pools of no blocks. It is no part of the
  // constructor, since a device that fails must not be closed before the other ranks have heard.
  void load(const Engine& engine, RankGroup& group) {
    if (group.size() > 1) device_->join({group, plan_.rank, engine.plans}, limits_);
    const RankFile& file = engine.files[plan_.rank];
    memory_.constants = device_->load_constants(file.constants);
    place_activations(engine.plans);
    allocate_kv_pools(std::vector<std::int32_t>(plan_.kv_groups.size()));
    try {
      kernels_ = device_->bind(plan_, limits_, memory_);
    } catch (const std::runtime_error& error) {
      if (plan_.tensorrt) throw;  // its refusals come with the command that rebuilds it
      throw std::runtime_error(message("cannot load ", file.path.string(), ": ", error.what(),
                                       ". If the file is at fault, make an engine with "
                                       "`trtstack build MODEL -o DIR`."));
    }
    device_->warm_up(kernels_);  // so that what it takes is not counted as free
  }

  // Replaces the pools. `num_blocks` has an entry for each KV group.
  void place_pools(std::span<const std::int32_t> num_blocks, const StatePoolInfo& states) {
    if (states.size() > 0) {
      states_ = device_->allocate(plan_.state_bytes * states.size(),
                                  "recurrent state (lower state_cache_size or max_batch_size)");
      memory_.states = states_.get();
    }
    allocate_kv_pools(num_blocks);
    device_->warm_up(kernels_);
  }

  void place_adapter_pool(std::size_t bytes) {
    adapters_.reset();
    adapters_ = device_->allocate(bytes, "adapters (lower their device_cache_size)");
    memory_.adapters = adapters_.get();
  }

  void write_adapter(std::span<const std::byte> bytes, AdapterPlace place) const {
    device_->write_adapter(memory_.adapters + place * kAdapterAlignment, bytes);
  }

  void submit(const Batch& batch) { device_->submit(batch, kernels_); }

  Device& device() const { return *device_; }
  const std::byte* constants() const { return memory_.constants; }
  const Plan& plan() const { return plan_; }
  const MemoryMap& memory() const { return memory_; }

  // From now on, `watcher` is called after each call of the operation's kernel.
  void run_after(std::size_t operation, const Kernel& watcher) {
    kernels_[operation] = [kernel = std::move(kernels_[operation]), watcher] {
      kernel();
      watcher();
    };
  }

  std::size_t block_bytes(std::size_t group) const {
    if (group == plan_.kv_groups.size()) return plan_.state_bytes;
    return plan_.kv_groups.at(group).bytes_per_token() * limits_.tokens_per_block;
  }

 private:
  void place_activations(std::span<const Plan> plans) {
    memory_.arena_rows = arena_rows(limits_);
    arena_ = device_->allocate(memory_.arena_rows * plan_.arena_bytes_per_row,
                               "activations (lower max_num_tokens)");
    logits_ = device_->allocate(sizeof(float) * limits_.max_outputs * widest_logits(plans),
                                "logits (lower max_batch_size)");
    memory_.arena = arena_.get();
    memory_.logits = reinterpret_cast<float*>(logits_.get());
  }

  void allocate_kv_pools(std::span<const std::int32_t> num_blocks) {
    kv_pools_.clear();
    memory_.kv_pools.clear();
    for (std::size_t group = 0; group < num_blocks.size(); ++group) {
      kv_pools_.push_back(device_->allocate(block_bytes(group) * (num_blocks[group] + 1),
                                            "the KV cache (lower free_gpu_memory_fraction)"));
      memory_.kv_pools.push_back({kv_pools_.back().get(), num_blocks[group]});
    }
  }

  // Each member may refer to those above it.
  const Plan& plan_;
  const StepLimits& limits_;
  std::unique_ptr<Device> device_;
  DeviceBuffer arena_;
  DeviceBuffer logits_;
  std::vector<DeviceBuffer> kv_pools_;
  DeviceBuffer states_;
  DeviceBuffer adapters_;
  MemoryMap memory_;
  std::vector<Kernel> kernels_;
};

}  // namespace trtstack
