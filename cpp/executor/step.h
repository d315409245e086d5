// What the executor remembers of a step between planning it and reading its results.
#pragma once

#include <cstdint>
#include <vector>

#include "executor/sequence.h"
#include "trtstack/stats.h"

namespace trtstack {

struct StepSlice {
  // Set by the scheduler: the sequence's positions from start to end are computed.
  Sequence* sequence = nullptr;
  std::int32_t start = 0;
  std::int32_t end = 0;

  // Set by build_batch. Results come in this order: the prompt's rows, then the draw.
  std::int32_t first_prompt_row = 0;
  std::int32_t end_prompt_row = 0;
  bool draws = false;
  std::int32_t first_sample = 0;
  std::int32_t first_alternative = 0;
  std::int32_t first_logits_row = 0;
};

struct Step {
  StepId id = 0;
  std::vector<StepSlice> slices;
  InflightBatchingStats stats;
};

}  // namespace trtstack
