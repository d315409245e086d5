// Runs a plan's draft head after a step. See runtime/engine/draft_head.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "backends/cpu/context.h"
#include "backends/cpu/step_sampler.h"
#include "runtime/slice_links.h"

namespace trtstack::cpu {

class HeadPasses {
 public:
  // Makes the batch the context's step, runs the kernels, and gathers any logits.
  using RunPass = std::function<void(const Batch&, std::span<const Kernel>)>;

  // Each rank draws every guess, so none waits for another.
  HeadPasses(const float* logits, Context& context, RunPass run_pass)
      : head_(*context.plan->draft_head),
        context_(context),
        run_pass_(std::move(run_pass)),
        sampler_(*context.plan, logits, std::nullopt, context) {}

  // The context's step has been sampled, and `links` has judged it. `kernels` are the whole plan's.
  void run(std::span<const SampledToken> samples, std::span<const Kernel> kernels,
           LinkFollower& links) {
    const Batch& batch = *context_.step.batch;
    begin(batch, samples, links.verdicts());
    const std::span<const Kernel> first_pass = first_pass_of(*context_.plan, kernels);
    if (head_.block || guessers_.empty()) {
      run_pass_(pass_, first_pass);
      if (guessers_.empty()) return;
      lay_out_block(batch, *head_.block);
      return links.add_guesses(guess(kernels.subspan(head_.block->first_operation)));
    }
    for (int i = 0; i < std::ssize(guessers_); ++i) add_output(batch, i, guessers_[i].row, 0);
    for (int depth = 1;; ++depth) {
      const std::span<const SampledToken> guesses = guess(first_pass);
      links.add_guesses(guesses);
      if (best_chance(guesses) < batch.least_guess_chance || depth == batch.guess_depth) return;
      lay_out_chain(batch, guesses, depth);
    }
  }

 private:
  struct Guesser {
    std::int32_t row = 0;  // the last of its slice that stays
    std::int32_t position = 0;
    std::int32_t first_block = 0;
    TokenId drawn = 0;
    float chance = 1;  // of all its guesses so far, by the head's own account
  };

  void begin(const Batch& batch, std::span<const SampledToken> samples,
             std::span<const Verdict> verdicts) {
    pass_.clear();
    pass_.block_tables = batch.block_tables;
    guessers_.resize(batch.guess_samples.size());
    if (!guessers_.empty()) pass_.adjustments = batch.adjustments;
    for (std::size_t i = 0; i < batch.links.size(); ++i) {
      const SliceLink& link = batch.links[i];
      const SequenceSlice& slice = batch.slices[i];
      add_slice(slice.num_tokens, slice.start_position, slice.first_block);
      for (int row = link.first_token; row < link.first_token + link.num_tokens; ++row) {
        pass_.tokens[row] = token_after(link, row, context_.step.tokens.data(), samples.data());
      }
      if (link.guesser == kNone) continue;
      const int row = link.first_token + link.num_tokens - 1 - verdicts[i].num_rejected;
      guessers_[link.guesser] = {row, context_.step.positions[row], slice.first_block,
                                 verdicts[i].token};
    }
  }

  // Returns its first row.
  int add_slice(int num_tokens, int position, int first_block, TokenId token = 0) {
    const auto first = static_cast<int>(pass_.tokens.size());
    pass_.slices.push_back({first, num_tokens, position, first_block});
    pass_.tokens.resize(first + num_tokens, token);
    return first;
  }

  void add_output(const Batch& batch, int guesser, int row, int depth) {
    SampleSpec& spec = pass_.samples.emplace_back(batch.guess_samples[guesser]);
    spec.output = static_cast<std::int32_t>(pass_.output_rows.size());
    spec.position = guessers_[guesser].position + 2 + depth;
    pass_.output_rows.push_back(row);
  }

  void clear_rows() {
    pass_.tokens.clear();
    pass_.slices.clear();
    pass_.output_rows.clear();
    pass_.samples.clear();
  }

  void lay_out_chain(const Batch& batch, std::span<const SampledToken> guesses, int depth) {
    const auto& [state, next_state] = *head_.chain;
    std::copy_n(context_.row_of(next_state, 0), guessers_.size() * state.width,
                context_.row_of(state, 0));
    clear_rows();
    for (int i = 0; i < std::ssize(guessers_); ++i) {
      add_slice(1, guessers_[i].position + depth, guessers_[i].first_block, guesses[i].token);
      add_output(batch, i, i, depth);
    }
  }

  void lay_out_block(const Batch& batch, const GuessBlock& block) {
    clear_rows();
    for (const Guesser& one : guessers_) {
      const int first = add_slice(block.size, one.position + 1, one.first_block, block.mask_token);
      pass_.tokens[first] = one.drawn;
    }
    for (int depth = 0; depth < batch.guess_depth; ++depth) {
      for (int i = 0; i < std::ssize(guessers_); ++i) {
        add_output(batch, i, i * block.size + 1 + depth, depth);
      }
    }
  }

  std::span<const SampledToken> guess(std::span<const Kernel> kernels) {
    run_pass_(pass_, kernels);
    sampler_.sample();
    return sampler_.results().samples;
  }

  float best_chance(std::span<const SampledToken> guesses) {
    float best = 0;
    for (std::size_t i = 0; i < guesses.size(); ++i) {
      best = std::max(best, guessers_[i].chance *= std::exp(guesses[i].log_prob));
    }
    return best;
  }

  const DraftHead& head_;
  Context& context_;
  RunPass run_pass_;
  StepSampler sampler_;
  Batch pass_;
  std::vector<Guesser> guessers_;
};

}  // namespace trtstack::cpu
