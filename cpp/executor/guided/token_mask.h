// The tokens that a grammar allows at one position.
#pragma once

#include <cstdint>
#include <vector>

#include "trtstack/request.h"

namespace trtstack {

struct TokenMask {
  std::vector<std::uint32_t> words;  // as in SampleSpec::first_mask_word
  bool must_end = false;             // it allows end ids and nothing else

  bool allows(TokenId token) const { return (words[token / 32] & bit_of(token)) != 0; }
  void allow(TokenId token) { words[token / 32] |= bit_of(token); }
  void forbid(TokenId token) { words[token / 32] &= ~bit_of(token); }

  static std::uint32_t bit_of(TokenId token) {
    return 1U << (static_cast<std::uint32_t>(token) % 32);
  }
};

}  // namespace trtstack
