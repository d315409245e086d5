// A plan's shapes and offsets are checked here before any kernel sees them. Each function throws
// std::runtime_error for the first fault.
#pragma once

#include <span>

#include "runtime/engine/plan.h"

namespace trtstack {

// Everything but the operations.
void check_plan_sizes(const Plan& plan);

void check_operation(const Plan& plan, const Operation& operation);

void check_tensorrt_plan(const Plan& plan, const TensorRtEngine& engine);

// They are the last operation's output, and the only value outside the arena. A draft head's are
// then the last, and are checked along with the rest of it.
void check_logits(const Plan& plan, const Value& logits);

// `vision` is a tower's plan, whose operations have been checked, and `plan` the decoder's.
void check_vision(const Plan& vision, const Plan& plan);

// Checks the last of `plans` against those before it, since ranks that disagree about their
// collectives would wait for each other for ever.
void check_next_rank(std::span<const Plan> plans, std::int32_t world_size);

}  // namespace trtstack
