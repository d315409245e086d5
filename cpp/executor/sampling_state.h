// Turns a request's sampling options and a sequence's history into what the runner samples by.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "executor/guided/token_mask.h"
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
  // The request must outlive this object.
  SamplingState(const Request& request, std::int32_t sequence_index);

  void count_generated(TokenId token);

  // Whether a draw must wait until the token before it has reached the host.
  bool needs_previous_token() const { return has_bad_phrases_ || is_guided_; }

  void add_draw(const DrawContext& context, std::int32_t output, Batch& batch) const;

  // Whether `tokens` ends in a generated stop word, with min_tokens reached.
  bool reached_stop_word(std::span<const TokenId> tokens) const;

 private:
  void ban_for_this_draw(const DrawContext& context, const SampleSpec& spec, Batch& batch) const;

  const Request* request_ = nullptr;
  SampleSpec spec_;                           // what all draws have in common
  std::vector<TokenAdjustment> adjustments_;  // ascending by token
  std::int32_t first_end_position_ = 0;       // of the earliest token that may end the sequence
  bool has_penalties_ = false;
  bool has_bad_phrases_ = false;  // bad words of several tokens
  bool has_stop_words_ = false;
  bool is_guided_ = false;
};

}  // namespace trtstack
