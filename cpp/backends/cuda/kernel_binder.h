// Binds a plan's operations to the plugins' launchers.
#pragma once

#include <map>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/memory.h"
#include "backends/cuda/step.h"
#include "common/half_type.h"
#include "common/row_output.h"
#include "runtime/ranks/device.h"

namespace trtstack::cuda {

// Owns the workspaces that its kernels use, and so outlives them, as do all its arguments.
class KernelBinder {
 public:
  KernelBinder(const Plan& plan, const StepLimits& limits, const MemoryMap& memory,
               const Step& step, Allocator& allocator);

  // What it will allocate on the current card, for each row of the arena.
  static std::size_t workspace_bytes_per_row(const Plan& plan);

  std::vector<Kernel> bind_all();
  // One for each KV group.
  std::span<PagedAttention> attention() { return attention_; }

 private:
  void set_up_attention(const StepLimits& limits);
  void allocate_workspaces();
  void check_types(const Operation& operation) const;
  bool hands_over_fp8(std::size_t index) const;
  RowOutput output_of(std::size_t index, const Value& value) const;
  RowOutput fp8_input_of(const LinearOp& op) const;

  Kernel bind(const EmbeddingOp& op, std::size_t index);
  Kernel bind(const NormOp& op, std::size_t index);
  Kernel bind(const LinearOp& op, std::size_t index);
  Kernel bind(const AttentionOp& op, std::size_t index);
  Kernel bind(const SelectRowsOp& op, std::size_t index);
  Kernel bind(const ExpertsOp& op, std::size_t index);
  Kernel bind(const AllReduceOp& op, std::size_t index);
  // The table for this rotation, and a kernel that fills it if no earlier layer does.
  std::pair<const float*, Kernel> bind_rope(const Rope& rope);
  void launch_rope(const Rope& rope, float* table) const;
  // Null without a QK norm. It works in place, as nothing but attention reads qkv.
  Kernel bind_qk_norm(const AttentionOp& op) const;

  const Plan& plan_;
  const MemoryMap& memory_;
  const Step& step_;
  Allocator& allocator_;
  HalfType type_;
  int sm_;
  std::vector<PagedAttention> attention_;
  DeviceBuffer attention_workspace_;
  std::map<Rope, DeviceBuffer> rope_tables_;
  DeviceBuffer transformed_;  // the input of a linear layer, reordered and scaled
  DeviceBuffer product_;      // of a linear layer, before its activation
  DeviceBuffer fp8_values_;   // the input of the next FP8 product
  DeviceBuffer fp8_scales_;
  DeviceBuffer experts_workspace_;
};

}  // namespace trtstack::cuda
