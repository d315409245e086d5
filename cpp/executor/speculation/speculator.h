// Decides how many draft tokens each step verifies. The verifying itself is in step_results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "executor/guided/guide.h"
#include "executor/speculation/drafter.h"
#include "executor/speculation/step_costs.h"
#include "kv_cache/kv_cache.h"
#include "runtime/runner.h"
#include "trtstack/config.h"
#include "trtstack/stats.h"

namespace trtstack {

class Speculator {
 public:
  // With no `draft_runner`, drafts are looked up. `runner` is the target's.
  Speculator(const SpeculativeConfig& config, std::unique_ptr<Runner> draft_runner, KvCache& cache,
             const ExecutorLimits& limits, const RunnerInfo& runner)
      : adaptive_(config.adaptive),
        max_rows_(std::min(limits.max_num_tokens, runner.max_outputs)),
        max_short_length_(runner.max_short_length),
        cache_(cache),
        drafter_(draft_runner != nullptr ? make_engine_drafter(std::move(draft_runner), limits)
                                         : make_lookup_drafter()),
        chances_(config.max_draft_len) {
    if (cache.has_states() && !cache.has_snapshots()) {
      throw std::invalid_argument("speculative_config needs a state_cache_size above 0");
    }
  }

  // Lengthens the slices of a planned step, while no other is in flight. Sets PlannedStep::started.
  void add_drafts(PlannedStep& step) {
    choose(step);
    std::ranges::sort(candidates_, {}, &Candidate::slice);
    std::vector<Draft> drafts;
    for (const Candidate& candidate : candidates_) {
      Sequence* sequence = step.slices[candidate.slice].sequence;
      if (drafts.empty() || drafts.back().sequence != sequence) drafts.push_back({sequence});
      ++drafts.back().wanted;
    }
    if (drafts.empty()) return;
    drafter_->draft(drafts);

    // Grammars look ahead on this thread. That counts as part of the step, and may add half to it.
    step.started = Clock::now();
    const Seconds plain = costs_.estimate(step.stats.num_gen_requests);
    const Clock::time_point deadline =
        adaptive_ ? step.started + std::chrono::duration_cast<Clock::duration>(plain / 2)
                  : Clock::time_point::max();
    auto draft = drafts.begin();
    for (StepSlice& slice : step.slices) {
      if (draft != drafts.end() && draft->sequence == slice.sequence) {
        attach(*draft++, deadline, slice, step);
      }
    }
  }

  // Whether to collect this step before planning the next, which could then have drafts.
  bool needs_results_of(const PlannedStep& in_flight) {
    if (!in_flight.drafts.empty()) return true;
    choose(in_flight);
    return !candidates_.empty();
  }

  void observe(const PlannedStep& step, const StepResult& result) {
    const auto num_drafts = static_cast<std::int32_t>(step.drafts.size());
    if (step.stats.num_context_requests == 0) {
      costs_.record(step.stats.num_gen_requests + num_drafts, step.duration);
    }
    stats_.num_draft_tokens += num_drafts;
    stats_.num_accepted_tokens += step.num_accepted;
    drafter_->observe(step, result);
  }

  const SpecDecodingStats& stats() const { return stats_; }

 private:
  static constexpr float kLeastWorth = 0.1F;
  // Drafts must promise this much more than a plain step, since measurements are noisy.
  static constexpr double kLeastGain = 1.03;
  // A drafter's catching up must pay within this many steps.
  static constexpr std::int32_t kHorizon = 128;

  struct Candidate {
    float worth = 0;  // the tokens that verifying it is expected to gain
    std::int32_t slice = 0;
    std::int32_t depth = 0;  // its place in the slice's draft, from 1
  };

  // Leaves in candidates_ the draft tokens worth having. A step with a prompt's chunk gets none: it
  // is long already, and its time says little about a decoding step's.
  void choose(const PlannedStep& step) {
    candidates_.clear();
    const std::int32_t num_sequences = step.stats.num_gen_requests;
    if (step.stats.num_context_requests > 0 || num_sequences >= max_rows_) return;
    const Seconds time_per_token = costs_.estimate(num_sequences) / num_sequences;
    if (adaptive_ && time_per_token == Seconds{}) return;

    for (std::int32_t i = 0; i < num_sequences; ++i) {
      Sequence& sequence = *step.slices[i].sequence;
      if (sequence.request->draws_on_host) continue;
      if (sequence.phase == Phase::kDecoding) add_candidates(sequence, i, time_per_token);
    }
    std::ranges::sort(candidates_, [](const Candidate& a, const Candidate& b) {
      return std::tie(b.worth, a.depth, a.slice) < std::tie(a.worth, b.depth, b.slice);
    });
    candidates_.resize(std::min<std::size_t>(candidates_.size(), max_rows_ - num_sequences));
    if (adaptive_) candidates_.resize(most_profitable_count(num_sequences));
  }

  void add_candidates(Sequence& sequence, std::int32_t slice, Seconds time_per_token) {
    const std::int32_t tokens_left = sequence.max_length - sequence.length();
    std::int32_t room = tokens_left - 1;
    // A draft must not make a short sequence long.
    if (!sequence.is_long) room = std::min(room, max_short_length_ - sequence.length());
    const auto chances = std::span(chances_).first(std::min<std::size_t>(chances_.size(), room));
    std::ranges::fill(chances, 0.0F);
    drafter_->forecast(sequence, chances);
    if (chances.empty() || chances.front() == 0) return;

    float share_left = 1;  // of the gain, once catching up is paid for
    if (adaptive_) {
      const std::int32_t steps = std::min(tokens_left / 2, kHorizon);
      share_left -=
          static_cast<float>(drafter_->time_to_catch_up(sequence) / time_per_token / steps);
    }
    std::int32_t depth = 0;
    for (const float chance : chances) {
      if (chance * share_left <= (adaptive_ ? kLeastWorth : 0)) break;
      candidates_.push_back({chance * share_left, slice, ++depth});
    }
  }

  // How many of the best candidates give the most tokens a second.
  std::size_t most_profitable_count(std::int32_t num_sequences) const {
    const Seconds plain = costs_.estimate(num_sequences);
    double best_rate = kLeastGain * num_sequences / plain.count();
    std::size_t best_count = 0;
    double tokens = num_sequences;
    std::int32_t rows = num_sequences;
    std::int32_t num_drafted = 0;  // sequences
    std::int32_t depth = 0;
    for (const Candidate& candidate : candidates_) {
      tokens += candidate.worth;
      num_drafted += candidate.depth == 1 ? 1 : 0;
      depth = std::max(depth, candidate.depth);
      const Seconds time =
          std::max(plain, costs_.estimate(++rows)) + depth * drafter_->time_per_token(num_drafted);
      if (tokens / time.count() > best_rate) {
        best_rate = tokens / time.count();
        best_count = rows - num_sequences;
      }
    }
    return best_count;
  }

  // Drafts take only slots that are to spare, and never preempt.
  void attach(const Draft& draft, Clock::time_point deadline, StepSlice& slice, PlannedStep& step) {
    Sequence& sequence = *slice.sequence;
    const auto is_end = [&](TokenId token) { return sequence.request->rules.is_end(token); };
    TokenSpan tokens(draft.tokens.begin(), std::ranges::find_if(draft.tokens, is_end));
    if (sequence.guide != nullptr)
      tokens = tokens.first(sequence.guide->look_ahead(tokens, deadline));
    slice.first_draft = static_cast<std::int32_t>(step.drafts.size());
    slice.num_drafts = cache_.append_drafts(sequence.kv, static_cast<std::int32_t>(tokens.size()));
    slice.end += slice.num_drafts;
    step.drafts.insert(step.drafts.end(), tokens.begin(), tokens.begin() + slice.num_drafts);
  }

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
