// Binds a mixture of experts to its kernels.
#pragma once

#include "backends/cuda/memory.h"
#include "backends/cuda/step.h"
#include "common/half_type.h"
#include "experts/shape.h"
#include "runtime/ranks/device.h"

namespace trtstack::cuda {

ExpertsShape shape_of(const ExpertsOp& op);

// The kernel owns the table of its experts' addresses, which it has from `allocator`.
Kernel bind_experts(const ExpertsOp& op, HalfType type, void* workspace, const MemoryMap& memory,
                    const Step& step, Allocator& allocator);

}  // namespace trtstack::cuda
