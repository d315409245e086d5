// One sequence's way through its grammar.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "executor/clock.h"
#include "executor/guided/grammar.h"
#include "executor/guided/token_mask.h"

namespace trtstack {

// The executor's thread has it while it is ready, and a worker from hand_over() until advance()
// returns.
class Guide {
 public:
  Guide(std::shared_ptr<const Grammar> grammar, Tokens end_ids)
      : grammar_(std::move(grammar)), end_ids_(std::move(end_ids)), masks_{{grammar_->first_mask}} {
    settle_end_ids(grammar_->allows_empty_output, masks_.front());
  }

  bool is_ready() const { return ready_.load(std::memory_order_acquire); }
  // For the next token, or for the one after this many of those given to look_ahead().
  const TokenMask& mask(std::size_t num_drafts) const { return masks_[num_drafts]; }
  // How long its latest mask took.
  Clock::duration mask_time() const { return mask_time_; }

  // Computes the mask after each draft, up to the first that the grammar forbids or the deadline.
  // Returns how many drafts have one. No draft is an end id.
  // On a copy: not every grammar can be rolled back, and a draft that is too costly must not fail
  // a request that would never have gone there.
  std::size_t look_ahead(std::span<const TokenId> drafts, Clock::time_point deadline) {
    std::optional<Matcher> ahead;
    std::size_t count = 0;
    for (; count < drafts.size(); ++count) {
      if (!masks_[count].allows(drafts[count]) || Clock::now() + mask_time_ > deadline) break;
      if (!ahead) ahead.emplace(matcher_ ? *matcher_ : grammar_->start);
      if (masks_.size() == count + 1) masks_.emplace_back();
      try {
        ahead->consume(drafts.subspan(count, 1));
        compute_mask(*ahead, masks_[count + 1]);
      } catch (const std::runtime_error&) {
        break;
      }
    }
    return count;
  }

  // `generated` is all of the output so far.
  void hand_over(std::span<const TokenId> generated) {
    const auto fresh = generated.subspan(std::exchange(num_handed_over_, generated.size()));
    unconsumed_.assign(fresh.begin(), fresh.end());
    ready_.store(false, std::memory_order_relaxed);
  }

  // If it throws, the guide is never ready again.
  void advance() {
    const Clock::time_point start = Clock::now();
    if (!matcher_) matcher_.emplace(grammar_->start);
    matcher_->consume(unconsumed_);
    compute_mask(*matcher_, masks_.front());
    mask_time_ = Clock::now() - start;
    ready_.store(true, std::memory_order_release);
  }

 private:
  void compute_mask(Matcher& matcher, TokenMask& mask) const {
    matcher.compute_mask(mask.words);
    settle_end_ids(matcher.is_complete(), mask);
  }

  // An end id that is also text is forbidden as text: it would end the output there.
  void settle_end_ids(bool is_complete, TokenMask& mask) const {
    for (const TokenId token : end_ids_) mask.forbid(token);
    mask.must_end = is_complete &&
                    std::ranges::all_of(mask.words, [](std::uint32_t word) { return word == 0; });
    if (!is_complete) return;
    for (const TokenId token : end_ids_) mask.allow(token);
  }

  std::shared_ptr<const Grammar> grammar_;
  Tokens end_ids_;
  std::optional<Matcher> matcher_;  // copied from the grammar on first need, by a worker
  std::vector<TokenMask> masks_;
  Tokens unconsumed_;
  std::size_t num_handed_over_ = 0;
  Clock::duration mask_time_{};
  std::atomic<bool> ready_ = true;
};

}  // namespace trtstack
