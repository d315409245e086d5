// Turns a request's sampling options and a sequence's history into what the runner samples by.
#pragma once

#include <cstdint>
#include <span>

#include "executor/guided/token_mask.h"
#include "executor/requests/token_rules.h"
#include "runtime/batch.h"
#include "trtstack/request.h"

namespace trtstack {

// What comes before a draw.
struct DrawContext {
  std::span<const TokenId> tokens;
  std::span<const TokenId> drafts;  // follow the tokens, and are taken to be accepted
  bool forwarded = false;           // one token follows that the host does not know yet
  const TokenMask* mask = nullptr;
};

class SamplingState {
 public:
  SamplingState() = default;
  // The rules must outlive this object.
  SamplingState(const Request& request, const TokenRules& rules, std::int32_t sequence_index);

  void count_generated(TokenId token);

  // Whether a draw must wait until the token before it has reached the host.
  bool needs_previous_token() const { return needs_previous_token_; }

  void add_draw(const DrawContext& context, std::int32_t output, Batch& batch) const;

  // Whether `tokens` ends in a generated stop word, with min_tokens reached.
  bool reached_stop_word(std::span<const TokenId> tokens) const;

 private:
  std::span<const TokenAdjustment> bans_at(std::int32_t position, const DrawContext& context,
                                           Adjustments& storage) const;

  const TokenRules* rules_ = nullptr;
  SampleSpec spec_;          // what all draws have in common
  Adjustments adjustments_;  // only with penalties: the rules', with its counts
  std::int32_t prompt_length_ = 0;
  std::int32_t first_end_position_ = 0;  // of the earliest token that may end the sequence
  bool has_penalties_ = false;
  bool needs_previous_token_ = false;
};

}  // namespace trtstack
