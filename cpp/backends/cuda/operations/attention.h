#pragma once

#include <utility>

#include "backends/cuda/context.h"

namespace trtstack::cuda {

// Of one row: a cosine and a sine for each frequency. LongRoPE's table is chosen from two more.
inline std::size_t rope_table_bytes(const Rope& rope) {
  return (rope.long_inverse_frequencies ? 3 : 1) * 2 * rope.inverse_frequencies.size;
}

// The table for this rotation, and a kernel that fills it if no earlier layer does.
std::pair<const float*, Kernel> bind_rope(const Rope& rope, Context& context);

}  // namespace trtstack::cuda
