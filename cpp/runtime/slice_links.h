// What Batch::links mean, for a runner that follows them on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/batch.h"

namespace trtstack {

// Remembers of each step what the next may go on from.
class LinkFollower {
 public:
  // Fills in the tokens, positions and states that the batch leaves to the step before.
  void resume(Batch& batch) const {
    for (std::size_t i = 0; i < batch.links.size(); ++i) {
      const SliceLink& link = batch.links[i];
      for (std::int32_t j = 0; link.previous_guesser != kNone && j < link.num_drafts; ++j) {
        batch.tokens[link.first_token + 1 + j] =
            guesses_.at(j * num_guessers_ + link.previous_guesser).token;
      }
      if (link.previous == kNone) continue;
      const Verdict& verdict = verdicts_.at(link.previous);
      batch.tokens[link.first_token] = verdict.token;
      batch.slices[i].start_position -= verdict.num_rejected;
      for (std::int32_t j = 0; j <= link.num_drafts; ++j) {
        batch.samples[link.first_sample + j].position -= verdict.num_rejected;
        if (link.first_token + j >= std::ssize(batch.rope_positions)) continue;
        for (auto& axis : batch.rope_positions[link.first_token + j]) axis -= verdict.num_rejected;
      }
      if (!batch.state_runs.empty()) batch.state_runs[link.first_token].source = verdict.state;
    }
  }

  // `tokens` are the batch's, with none left to fill in.
  void judge(const Batch& batch, std::span<const TokenId> tokens,
             std::span<const SampledToken> samples) {
    const bool has_row_states = batch.state_runs.size() == tokens.size();
    verdicts_.clear();
    guesses_.clear();
    num_guessers_ = batch.guess_samples.size();
    for (const SliceLink& link : batch.links) {
      verdicts_.push_back(judge_drafts(link, tokens.data(), samples.data(),
                                       has_row_states ? batch.state_runs.data() : nullptr));
    }
  }

  void add_guesses(std::span<const SampledToken> more) {
    guesses_.insert(guesses_.end(), more.begin(), more.end());
  }

  std::span<const Verdict> verdicts() const { return verdicts_; }
  std::span<const SampledToken> guesses() const { return guesses_; }

 private:
  std::vector<Verdict> verdicts_;      // [slice]
  std::vector<SampledToken> guesses_;  // [depth, guessers]
  std::size_t num_guessers_ = 0;
};

}  // namespace trtstack
