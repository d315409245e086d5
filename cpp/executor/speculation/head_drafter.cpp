#include "executor/speculation/head_drafter.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <vector>

namespace trtstack {
namespace {

constexpr float kHopefulHitRate = 0.6F;
constexpr float kGuessesOfSequence = 32;  // that its own rate remembers
constexpr float kGuessesOfAll = 128;
// Tries come after the model has run alone for this many times what one takes.
constexpr double kRestBetweenTries = 300;

struct Guesses final : DraftState {
  // The latest that have reached the host. They follow the sequence's first `length` tokens.
  Tokens tokens;
  std::vector<float> confidences;
  std::int32_t length = 0;
  // Those of its latest step, which may be in flight.
  std::int32_t guesser = kNone;
  std::int32_t num_ordered = 0;
  HitRate acceptance;

  std::optional<ContextIndex> index;
  Tokens offer;  // of its latest forecast, if that had no token in flight
};

Guesses& guesses_of(const Sequence& sequence) {
  return static_cast<Guesses&>(*sequence.draft_state);
}

}  // namespace

void HeadDrafter::Prospects::forecast(Sequence& sequence, std::span<float> chances) {
  if (sequence.draft_state == nullptr) sequence.draft_state = std::make_unique<Guesses>();
  const float rate =
      guesses_of(sequence).acceptance.estimate(drafter_.acceptance_.estimate(kHopefulHitRate));
  float so_far = 1;
  for (std::int32_t i = 0; i < std::ssize(chances) && i < drafter_.head_.max_depth; ++i) {
    chances[i] = so_far *= rate;
  }
}

Seconds HeadDrafter::Prospects::time_to_draft(std::int32_t num_sequences,
                                              std::int32_t depth) const {
  return drafter_.costs_.estimate(num_sequences) * (drafter_.head_.block_size > 0 ? 1 : depth);
}

HitRate& HeadDrafter::rate_of(const Sequence& sequence, float confidence) {
  const auto level = static_cast<std::size_t>(std::sqrt(confidence) * kConfidenceLevels);
  return by_confidence_[sequence.sampling.is_greedy() ? 1 : 0]
                       [std::min(level, kConfidenceLevels - 1)];
}

void HeadDrafter::forecast(Sequence& sequence, std::span<float> chances) {
  if (sequence.draft_state == nullptr) return;
  const Guesses& guesses = guesses_of(sequence);
  if (sequence.draws_in_flight > 0) {
    const auto count = std::min<std::size_t>(chances.size(), guesses.num_ordered);
    return prospects_.forecast(sequence, chances.first(count));
  }
  make_offer(sequence, chances);
}

// The guesses and the match are followed together while they agree, and then the likelier goes on.
void HeadDrafter::make_offer(const Sequence& sequence, std::span<float> chances) {
  Guesses& guesses = guesses_of(sequence);
  if (looks_up_ && !guesses.index) guesses.index.emplace(sequence.tokens);
  if (guesses.index) matches_.catch_up(*guesses.index, sequence.tokens);
  bool follows_match = guesses.index && guesses.index->matched() > 0;
  auto num_guesses = guesses.length == sequence.length() ? std::ssize(guesses.tokens) : 0;

  guesses.offer.clear();
  float so_far = 1;
  for (std::int32_t i = 0; i < std::ssize(chances) && (follows_match || i < num_guesses); ++i) {
    const bool has_guess = i < num_guesses;
    TokenId token = 0;
    float chance = 0;
    if (has_guess) {
      const float confidence = guesses.confidences[i];
      token = guesses.tokens[i];
      chance = rate_of(sequence, confidence).estimate(std::max(confidence, 0.01F));
    }
    if (follows_match) {
      const TokenId found = guesses.index->foretold(sequence.tokens, i);
      const std::int32_t matched = guesses.index->matched() + i;
      const float alone = matches_.estimate(matched);
      if (has_guess && found == token) {
        chance = std::max(chance, agreed_.estimate(matched, alone));
      } else if (const float own =
                     has_guess ? disputed_.estimate(matched, alone * (1 - chance)) : alone;
                 own > chance) {
        token = found;
        chance = own;
        num_guesses = 0;
      } else {
        follows_match = false;
      }
    }
    guesses.offer.push_back(token);
    chances[i] = so_far *= chance;
  }
}

void HeadDrafter::draft(std::span<Draft> drafts) {
  for (Draft& one : drafts) {
    const Guesses& guesses = guesses_of(*one.sequence);
    if (one.sequence->draws_in_flight > 0) {
      one.guesser = guesses.guesser;
      one.tokens.resize(one.wanted);
    } else {
      one.tokens.assign(guesses.offer.begin(), guesses.offer.begin() + one.wanted);
    }
  }
}

void HeadDrafter::settle(const StepSlice& slice, std::span<TokenId> drafts) const {
  std::copy_n(guesses_of(*slice.sequence).tokens.begin(), drafts.size(), drafts.begin());
}

bool HeadDrafter::is_due_for_a_try() const {
  return rested_ > kRestBetweenTries * costs_.estimate(1);
}

void HeadDrafter::note_orders(const PlannedStep& step) {
  for (const StepSlice& slice : step.slices) {
    if (slice.sequence->draft_state == nullptr) continue;
    Guesses& guesses = guesses_of(*slice.sequence);
    guesses.guesser = slice.guesser;
    guesses.num_ordered = slice.guesser == kNone ? 0 : step.guess_depth;
  }
}

// The tokens that came show which guesses were right, whether or not those were verified.
void HeadDrafter::judge(const Sequence& sequence) {
  Guesses& guesses = guesses_of(sequence);
  const TokenSpan came = TokenSpan(sequence.tokens).subspan(guesses.length);
  const std::optional<ContextIndex>& index = guesses.index;
  bool match_holds = index && index->length() == guesses.length && index->matched() > 0;
  for (std::size_t i = 0; i < std::min(came.size(), guesses.tokens.size()); ++i) {
    const bool hit = guesses.tokens[i] == came[i];
    guesses.acceptance.record(hit, kGuessesOfSequence);
    acceptance_.record(hit, kGuessesOfAll);
    rate_of(sequence, guesses.confidences[i]).record(hit, kGuessesOfAll);
    if (match_holds) {
      const auto offset = static_cast<std::int32_t>(i);
      const TokenId found = index->foretold(sequence.tokens, offset);
      match_holds = found == came[i];
      (found == guesses.tokens[i] ? agreed_ : disputed_)
          .record(index->matched() + offset, match_holds);
    }
    if (!hit) break;
  }
  guesses.tokens.clear();
  guesses.confidences.clear();
}

void HeadDrafter::observe(const PlannedStep& step, const StepResult& result) {
  for (const StepSlice& slice : step.slices) {
    const Sequence& sequence = *slice.sequence;
    if (sequence.draft_state == nullptr) continue;
    Guesses& guesses = guesses_of(sequence);
    if (!guesses.tokens.empty()) judge(sequence);
    if (slice.guesser == kNone) continue;
    guesses.length = sequence.length();
    for (std::size_t i = slice.guesser; i < result.guesses.size(); i += step.num_guessers) {
      const SampledToken& guess = result.guesses[i];
      guesses.tokens.push_back(guess.token);
      guesses.confidences.push_back(guess.status == SampleStatus::kOk ? std::exp(guess.log_prob)
                                                                      : 0);
    }
  }
  if (step.num_guessers == 0) {
    rested_ += step.duration;
    return;
  }
  rested_ = {};
  const std::size_t passes = head_.block_size > 0 ? 1 : result.guesses.size() / step.num_guessers;
  costs_.record(step.num_guessers, Seconds(result.guess_seconds) / passes);
}

}  // namespace trtstack
