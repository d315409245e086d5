// Decides how many draft tokens each step verifies, and how many a draft head guesses for the next.
// The verifying itself is in step_results.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "executor/speculation/drafter.h"
#include "executor/speculation/head_drafter.h"
#include "executor/speculation/step_costs.h"
#include "kv_cache/kv_cache.h"
#include "runtime/runner.h"
#include "trtstack/config.h"
#include "trtstack/stats.h"

namespace trtstack {

class Speculator {
 public:
  // With neither a `draft_runner` nor a draft head, drafts are looked up. `runner` is the target's.
  Speculator(const SpeculativeConfig& config, std::unique_ptr<Runner> draft_runner, KvCache& cache,
             const ExecutorLimits& limits, const RunnerInfo& runner);

  // Lengthens the slices of a planned step, and orders its guesses. Sets PlannedStep::started.
  void add_drafts(PlannedStep& step, bool step_in_flight = false);
  // Whether to collect this step before planning the next. That will have at most `most_decodes`
  // slices, all of them decoding, or else it may have a prompt.
  bool needs_results_of(const PlannedStep& in_flight, std::optional<std::int32_t> most_decodes);
  // Before a step's results are applied: fills in what the step before had left open.
  void settle(PlannedStep& step) const;
  void observe(const PlannedStep& step, const StepResult& result);

  const SpecDecodingStats& stats() const { return stats_; }

 private:
  struct Candidate {
    float worth = 0;  // the tokens that verifying it is expected to gain
    std::int32_t slice = 0;
    std::int32_t depth = 0;  // its place in the slice's draft, from 1
  };

  // What drafts are chosen for.
  struct Occasion {
    Forecaster& forecaster;
    std::int32_t max_rows = 0;
    bool is_next_step = false;  // and not the one at hand
    bool runs_ahead = false;    // of the results of the step before
  };

  bool can_run_ahead(const Sequence& sequence) const;
  void choose(const PlannedStep& step, const Occasion& occasion);
  void add_candidates(const PlannedStep& step, std::int32_t slice, const Occasion& occasion);
  std::size_t most_profitable_count(std::int32_t num_sequences, const Forecaster& forecaster) const;
  void verify_drafts(PlannedStep& step, bool step_in_flight);
  void attach(const Draft& draft, Clock::time_point deadline, StepSlice& slice, PlannedStep& step);
  void order_guesses(PlannedStep& step);
  void choose_guess_depth(PlannedStep& step) const;

  const bool adaptive_;
  const RunnerInfo runner_;
  const std::int32_t max_rows_;  // of a step in which every token has logits
  const std::int32_t max_seq_len_;
  KvCache& cache_;
  std::unique_ptr<Drafter> drafter_;
  HeadDrafter* head_ = nullptr;  // the same, if it is one
  StepCosts costs_;
  SpecDecodingStats stats_;

  std::vector<float> chances_;  // [max_draft_len]
  std::vector<Candidate> candidates_;
};

// Null where nothing is drafted. An engine with a draft head needs no config to speculate.
std::unique_ptr<Speculator> make_speculator(const std::optional<SpeculativeConfig>& config,
                                            std::unique_ptr<Runner> draft_runner, KvCache& cache,
                                            const ExecutorLimits& limits, const RunnerInfo& runner);

}  // namespace trtstack
