// A request's lists of tokens and words, indexed once for all its sequences, so that no step has to
// search or sort them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "runtime/sampling_spec.h"
#include "trtstack/request.h"

namespace trtstack {

using Adjustments = std::vector<TokenAdjustment>;  // ascending by token, each token once

// Appends both lists as one. Where they do not interleave, it costs no more than copying them.
void merge_adjustments(std::span<const TokenAdjustment> a, std::span<const TokenAdjustment> b,
                       std::vector<TokenAdjustment>& out);

// Bans each token that would complete a run of `size` tokens that the text already has. The text is
// `tokens` and then `drafts`.
Adjustments ngram_bans(std::span<const TokenId> tokens, std::span<const TokenId> drafts,
                       std::int32_t size);

// Finds the words that a text ends in, by bisection from its last token backwards.
class WordIndex {
 public:
  struct Word {
    std::span<const TokenId> tokens;  // never empty
    Adjustments bans;                 // of what may not follow it
  };

  WordIndex() = default;
  explicit WordIndex(std::vector<Word> words);

  bool empty() const { return words_.empty(); }
  // The text is `tokens` and then `drafts`.
  std::vector<const Word*> ends_of(std::span<const TokenId> tokens,
                                   std::span<const TokenId> drafts = {}) const;

 private:
  std::vector<Word> words_;  // each once, in the order of their reversed tokens
};

struct TokenRules {
  // The request must outlive this object.
  explicit TokenRules(const Request& request);

  bool is_end(TokenId token) const { return std::ranges::binary_search(end_ids, token); }

  Tokens end_ids;           // ascending
  Adjustments end_bans;     // until min_tokens
  Adjustments adjustments;  // before anything is generated
  WordIndex stop_words;
  WordIndex bad_phrases;  // bad words of several tokens, less their last
};

}  // namespace trtstack
