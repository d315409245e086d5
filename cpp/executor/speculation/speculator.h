// Decides how many draft tokens each step verifies. The verifying itself is in step_results.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "executor/speculation/drafter.h"
#include "executor/speculation/step_costs.h"
#include "kv_cache/kv_cache.h"
#include "runtime/runner.h"
#include "trtstack/config.h"
#include "trtstack/stats.h"

namespace trtstack {

class Speculator {
 public:
  // With no `draft_runner`, drafts are looked up. `max_outputs` is the target runner's.
  Speculator(const SpeculativeConfig& config, std::unique_ptr<Runner> draft_runner, KvCache& cache,
             const ExecutorLimits& limits, const RunnerInfo& runner);

  // Lengthens the slices of a planned step, while no other is in flight. Sets PlannedStep::started.
  void add_drafts(PlannedStep& step);
  // Whether to collect this step before planning the next, which could then have drafts.
  bool needs_results_of(const PlannedStep& in_flight);
  void observe(const PlannedStep& step, const StepResult& result);

  const SpecDecodingStats& stats() const { return stats_; }

 private:
  struct Candidate {
    float worth = 0;  // the tokens that verifying it is expected to gain
    std::int32_t slice = 0;
    std::int32_t depth = 0;  // its place in the slice's draft, from 1
  };

  void choose(const PlannedStep& step);
  void add_candidates(Sequence& sequence, std::int32_t slice, Seconds time_per_token);
  std::size_t most_profitable_count(std::int32_t num_sequences) const;
  void attach(const Draft& draft, Clock::time_point deadline, StepSlice& slice, PlannedStep& step);

  const bool adaptive_;
  const std::int32_t max_rows_;  // of a step in which every token has logits
  std::int32_t max_short_length_;
  KvCache& cache_;
  std::unique_ptr<Drafter> drafter_;
  StepCosts costs_;
  SpecDecodingStats stats_;

  std::vector<float> chances_;  // [max_draft_len]
  std::vector<Candidate> candidates_;
};

}  // namespace trtstack
