// Drafts with the engine's own head, which guesses at the end of a step for the next one.
#pragma once

#include <array>
#include <cstdint>

#include "executor/speculation/context_index.h"
#include "executor/speculation/drafter.h"
#include "executor/speculation/hit_rate.h"
#include "executor/speculation/step_costs.h"

namespace trtstack {

// As a Drafter it offers the guesses that it has, or has ordered, which cost nothing more. With
// `looks_up`, guesses that have reached the host give way to a likelier match in the context.
class HeadDrafter final : public Drafter {
 public:
  HeadDrafter(const DraftHeadInfo& head, bool looks_up) : head_(head), looks_up_(looks_up) {}

  void forecast(Sequence& sequence, std::span<float> chances) override;
  bool can_draft_ahead(const Sequence& /*sequence*/) const override { return true; }
  void draft(std::span<Draft> drafts) override;
  void settle(const StepSlice& slice, std::span<TokenId> drafts) const override;
  void observe(const PlannedStep& step, const StepResult& result) override;

  // What guesses that have yet to be ordered would gain and cost.
  Forecaster& prospects() { return prospects_; }
  // Whether it has been idle for so long that a guess, just to see if it comes true, costs little.
  bool is_due_for_a_try() const;
  // The step's guessers are settled.
  static void note_orders(const PlannedStep& step);

 private:
  static constexpr std::size_t kConfidenceLevels = 10;

  class Prospects final : public Forecaster {
   public:
    explicit Prospects(const HeadDrafter& drafter) : drafter_(drafter) {}
    void forecast(Sequence& sequence, std::span<float> chances) override;
    Seconds time_to_draft(std::int32_t num_sequences, std::int32_t depth) const override;

   private:
    const HeadDrafter& drafter_;
  };

  HitRate& rate_of(const Sequence& sequence, float confidence);
  void make_offer(const Sequence& sequence, std::span<float> chances);
  void judge(const Sequence& sequence);

  DraftHeadInfo head_;
  bool looks_up_;
  Prospects prospects_{*this};
  HitRate acceptance_;
  // For sampled and for greedy sequences, by the probability that the head gave its guess.
  std::array<std::array<HitRate, kConfidenceLevels>, 2> by_confidence_;
  MatchRates matches_;
  MatchRates agreed_;    // of those with which the head's guess agreed
  MatchRates disputed_;  // and of the others, where it had one
  StepCosts costs_;      // of a pass, by the number of guessers
  Seconds rested_{};     // the model's time since the last guess
};

}  // namespace trtstack
