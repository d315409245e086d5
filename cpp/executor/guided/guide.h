// One sequence's way through its grammar.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "executor/clock.h"
#include "executor/guided/grammar.h"
#include "executor/guided/token_mask.h"

namespace trtstack {

// The executor's thread has it while it is ready, and a worker from hand_over() until advance()
// returns.
class Guide {
 public:
  Guide(std::shared_ptr<const Grammar> grammar, Tokens end_ids);

  bool is_ready() const { return ready_.load(std::memory_order_acquire); }
  // For the next token, or for the one after this many of those given to look_ahead().
  const TokenMask& mask(std::size_t num_drafts) const { return masks_[num_drafts]; }
  // How long its latest mask took.
  Clock::duration mask_time() const { return mask_time_; }

  // Computes the mask after each draft, up to the first that the grammar forbids or the deadline.
  // Returns how many drafts have one. No draft is an end id.
  std::size_t look_ahead(std::span<const TokenId> drafts, Clock::time_point deadline);

  // `generated` is all of the output so far.
  void hand_over(std::span<const TokenId> generated);
  // If it throws, the guide is never ready again.
  void advance();

 private:
  void compute_mask(Matcher& matcher, TokenMask& mask) const;
  void settle_end_ids(bool is_complete, TokenMask& mask) const;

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
