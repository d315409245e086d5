// The tokens that a grammar allows at one position.
#pragma once

#include <cstdint>
#include <vector>

#include "trtstack/request.h"

namespace trtstack {

struct TokenMask {
  std::vector<std::uint32_t> words;  // as in SampleSpec::first_mask_word
  bool must_end = false;             // it allows end ids and nothing else

  bool allows(TokenId token) const { return (words[token / 32] >> (token % 32) & 1U) != 0; }
};

}  // namespace trtstack
