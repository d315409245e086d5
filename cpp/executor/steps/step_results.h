// Applies what a step computed to its sequences.
#pragma once

#include <cstdint>

#include "executor/requests/request_table.h"
#include "executor/steps/planned_step.h"
#include "kv_cache/kv_cache.h"
#include "runtime/batch.h"

namespace trtstack {

// For a draw that failed after `length` tokens.
void fail_request(RequestState& request, SampleStatus status, std::int32_t length,
                  RequestTable& requests);

// Whatever was computed for a sequence that has ended since the step was submitted is dropped.
void apply_results(PlannedStep& step, const StepResult& result, std::int32_t vocab_size,
                   KvCache& cache, RequestTable& requests);

}  // namespace trtstack
