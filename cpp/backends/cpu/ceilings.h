#pragma once

#include <optional>

#include "backends/cpu/context.h"

namespace trtstack::cpu {

// Measures the context's threads, with its kernels' instructions. Ranks call it together, so each
// finds its share of the machine.
Ceilings probe_ceilings(Context& context, const std::optional<Membership>& membership);

}  // namespace trtstack::cpu
