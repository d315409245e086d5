// Binds each operation of a plan to the CPU kernels. The context outlives what these return.
#pragma once

#include "backends/cpu/context.h"
#include "runtime/engine/plan.h"
#include "runtime/ranks/device.h"

namespace trtstack::cpu {

Kernel bind_embedding(const EmbeddingOp& op, Context& context);
Kernel bind_norm(const NormOp& op, Context& context);
Kernel bind_select_rows(const SelectRowsOp& op, Context& context);
Kernel bind_linear(const LinearOp& op, Context& context);
Kernel bind_experts(const ExpertsOp& op, Context& context);
Kernel bind_attention(const AttentionOp& op, const KvGroup& group, Context& context);

}  // namespace trtstack::cpu
