// What the executor remembers of a step between planning it and reading its results.
#pragma once

#include <cstdint>
#include <vector>

#include "executor/requests/sequence.h"
#include "kv_cache/kv_cache.h"
#include "runtime/batch.h"
#include "trtstack/stats.h"

namespace trtstack {

struct StepSlice {
  // Set by the scheduler: the sequence's positions from start to end are computed.
  Sequence* sequence = nullptr;
  std::int32_t start = 0;
  std::int32_t end = 0;

  // Set by the speculator: the last positions hold these of PlannedStep::drafts.
  std::int32_t first_draft = 0;
  std::int32_t num_drafts = 0;
  std::int32_t previous_guesser = kNone;  // these two as in SliceLink
  std::int32_t guesser = kNone;

  // Set by build_batch. Results come in this order: the prompt's rows, then the draws.
  std::int32_t first_prompt_row = 0;
  std::int32_t end_prompt_row = 0;
  bool draws = false;
  bool follows_drafts = false;  // that were in flight, so that `start` and `end` may be too high
  std::int32_t first_sample = 0;
  std::int32_t first_alternative = 0;
  std::int32_t first_logits_row = 0;

  std::int32_t num_accepted = 0;  // of the drafts; set by apply_results
};

// A draw whose token the host chooses: where its results will be. See decoding/host_draws.h.
struct HostDraw {
  Sequence* sequence = nullptr;
  std::int32_t sample = 0;
  std::int32_t first_alternative = 0;
  std::int32_t logits_row = 0;
};

struct PlannedStep {
  StepId id = 0;
  std::vector<StepSlice> slices;
  std::vector<HostDraw> host_draws;
  Tokens drafts;
  std::int32_t num_guessers = 0;
  std::int32_t guess_depth = 0;  // these two as in Batch
  float least_guess_chance = 0;
  bool has_links = false;
  std::int32_t num_guided_draws = 0;
  std::int32_t num_accepted = 0;  // of the drafts
  InflightBatchingStats stats;
  Clock::time_point started;
  Clock::duration duration{};  // from when the runner could begin it until it was collected

  TokenSpan drafts_of(const StepSlice& slice) const {
    return TokenSpan(drafts).subspan(slice.first_draft, slice.num_drafts);
  }

  // Keeps the capacity of the arrays.
  void clear() {
    slices.clear();
    host_draws.clear();
    drafts.clear();
    num_guided_draws = num_accepted = 0;
    num_guessers = guess_depth = 0;
    least_guess_chance = 0;
    stats = {};
  }
};

// Packs a planned step into the runner's flat arrays.
// Also notes in the step where each slice's results will be. `batch` has a table for each group.
void build_batch(PlannedStep& step, const KvCache& cache, Batch& batch);

}  // namespace trtstack
