// Packs a planned step into the runner's flat arrays.
#pragma once

#include "executor/steps/planned_step.h"
#include "kv_cache/kv_cache.h"
#include "runtime/batch.h"

namespace trtstack {

// Also notes in the step where each slice's results will be. `batch` has a table for each group.
void build_batch(PlannedStep& step, const KvCache& cache, Batch& batch);

}  // namespace trtstack
