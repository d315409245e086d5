// Drafts with a smaller model, which samples with the request's own settings and noise.
#pragma once

#include <memory>

#include "executor/speculation/drafter.h"
#include "runtime/runner.h"

namespace trtstack {

// Throws std::invalid_argument if the runner's vocabulary is not the target's.
std::unique_ptr<Drafter> make_engine_drafter(std::unique_ptr<Runner> runner,
                                             const ExecutorLimits& target);

}  // namespace trtstack
