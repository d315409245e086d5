#pragma once

#include <span>

#include "runtime/engine/plan.h"

namespace trtstack {

// Checks the last of `plans` against those before it, since ranks that disagree about their
// collectives would wait for each other for ever. Throws std::runtime_error for the first fault.
void check_next_rank(std::span<const Plan> plans, std::int32_t world_size);

}  // namespace trtstack
