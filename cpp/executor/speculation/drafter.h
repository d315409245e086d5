// Guesses how sequences go on. Its guesses decide how soon tokens come, never which.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "executor/clock.h"
#include "executor/requests/sequence.h"
#include "executor/steps/planned_step.h"
#include "runtime/batch.h"
#include "runtime/runner.h"

namespace trtstack {

struct Draft {
  Sequence* sequence = nullptr;
  std::int32_t wanted = 0;
  Tokens tokens;                 // no more than wanted
  std::int32_t guesser = kNone;  // of the step in flight, if the tokens only stand for its guesses
};

// Tells what drafts would gain and cost.
class Forecaster {
 public:
  virtual ~Forecaster() = default;

  // Sets chances[i] to the chance that its first i + 1 tokens would all be accepted, and leaves it
  // 0 where it has no such token. Called for every decoding sequence in most steps.
  virtual void forecast(Sequence& sequence, std::span<float> chances) = 0;
  // What it would take, once, to be able to draft for the sequence.
  virtual Seconds time_to_catch_up(const Sequence& /*sequence*/) const { return {}; }
  // What it would take to draft `depth` tokens for each of so many sequences.
  virtual Seconds time_to_draft(std::int32_t /*num_sequences*/, std::int32_t /*depth*/) const {
    return {};
  }
};

// What it knows of a sequence, it keeps in Sequence::draft_state. It must outlive those.
class Drafter : public Forecaster {
 public:
  // Whether its drafts would be as good without the results of the sequence's step in flight.
  virtual bool can_draft_ahead(const Sequence& /*sequence*/) const { return false; }
  // Each sequence has just had its forecast. One with a token in flight can be drafted ahead.
  virtual void draft(std::span<Draft> drafts) = 0;
  // Gives the tokens of a slice's Draft::guesser, once the step before has been observed.
  virtual void settle(const StepSlice& /*slice*/, std::span<TokenId> /*drafts*/) const {}
  // Every step of the target, once applied, with all that its runner returned.
  virtual void observe(const PlannedStep& /*step*/, const StepResult& /*result*/) {}
};

// Drafts what followed an earlier occurrence of a sequence's last tokens.
std::unique_ptr<Drafter> make_lookup_drafter();

// Drafts with a smaller model, which samples with the request's own settings and noise.
// Throws std::invalid_argument if the runner's vocabulary is not the target's.
std::unique_ptr<Drafter> make_engine_drafter(std::unique_ptr<Runner> runner,
                                             const ExecutorLimits& target);

}  // namespace trtstack
