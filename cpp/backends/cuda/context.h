// What the bound operations of one device share.
#pragma once

#include <map>
#include <vector>

#include "adapters/adapters.h"
#include "backends/cuda/memory.h"
#include "backends/cuda/step.h"
#include "common/half_type.h"
#include "fused_gemm/fused_gemm.h"
#include "runtime/ranks/device.h"

namespace trtstack::cuda {

inline constexpr std::string_view kWorkspace = "workspaces (lower max_num_tokens)";

// It outlives the kernels, as does all that it refers to.
struct Context {
  const Plan& plan;
  const MemoryMap& memory;
  const DeviceStep& step;
  Allocator& allocator;
  HalfType type;  // of the activations
  int sm;
  std::size_t index = 0;      // of the operation being bound
  bool next_is_done = false;  // a kernel sets it, having done the next operation's work too
  Prologue prologue;          // what a kernel has left for the product that comes next

  StepLimits limits;
  std::vector<PagedAttention> attention;  // for each KV group, unless they are latent
  DeviceBuffer attention_workspace;
  std::map<Rope, DeviceBuffer> rope_tables;
  DeviceBuffer transformed;  // the input of a linear layer, reordered and scaled
  DeviceBuffer product;      // of a linear layer, before its activation
  DeviceBuffer fp8_values;   // the input of the next FP8 product
  DeviceBuffer fp8_scales;
  DeviceBuffer experts_workspace;
  DeviceBuffer expert_sums;  // before their gates, in a step with adapters

  // Completes an operation's product for this step, which has adapters.
  AdapterProduct for_step(AdapterProduct adapted, Rows rows) const {
    adapted.type = type;
    adapted.rows = step.count(rows);
    adapted.pool = memory.adapters;
    adapted.places = rows == Rows::kTokens ? step.token_adapters : step.output_adapters;
    return adapted;
  }

  // The slots are placed after the kernels are bound, and until then no step names any.
  StatePart state_part(std::size_t offset) const {
    return {memory.states != nullptr ? reinterpret_cast<float*>(memory.states + offset) : nullptr,
            static_cast<std::int64_t>(plan.state_bytes / sizeof(float))};
  }
};

// Each file in operations/ specializes this. `op` outlives the kernel, which is not run in a step
// where its first output has no rows.
template <class Op>
Kernel bind_operation(const Op& op, Context& context);

}  // namespace trtstack::cuda
