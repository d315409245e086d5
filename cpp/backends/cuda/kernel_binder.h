// Binds a plan's operations to the plugins' launchers.
#pragma once

#include <span>
#include <vector>

#include "backends/cuda/context.h"

namespace trtstack::cuda {

// Owns the workspaces that its kernels use, and so outlives them, as do all its arguments.
class KernelBinder {
 public:
  KernelBinder(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
               const DeviceStep& step, Allocator& allocator);

  // What it will allocate on the current card, for each row of the arena.
  static std::size_t workspace_bytes_per_row(const Plan& plan);

  std::vector<Kernel> bind_all();
  // What only a step with adapters needs.
  void allocate_for_adapters();
  HalfType type() const { return context_.type; }
  // One for each KV group.
  std::span<PagedAttention> attention() { return context_.attention; }

 private:
  Context context_;
};

}  // namespace trtstack::cuda
