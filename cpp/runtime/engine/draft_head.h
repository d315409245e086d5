// A draft head: the last operations of a plan, which guess the tokens that the model will draw.
// They share its arena, weights, KV groups and logits' buffer, and run once it has been sampled.
//
// A first pass has the rows of the model's step, each with the token that follows it. It always
// runs, so the head's KV is as complete as the model's, and is cached and moved along with that.
// A head of the one kind (EAGLE-3, MTP) then has its first guesses, and runs again for each further
// one, with a row for each sequence. One of the other kind (DFlash) guesses a block at once.
#pragma once

#include <optional>

#include "runtime/engine/operands.h"

namespace trtstack {

struct GuessChain {
  Value state;       // [tokens], which the model has written for the first pass
  Value next_state;  // [outputs], which takes its place in the next pass

  static void fields(auto& chain, auto&& field) {
    field("state", chain.state);
    field("next_state", chain.next_state);
  }
};

// Its own operations follow the first pass's, which only write K and V. They get the last token
// drawn and then mask tokens, all of which see each other. Each mask's row guesses what it hides.
struct GuessBlock {
  std::int32_t first_operation = 0;
  std::int32_t size = 0;
  std::int32_t mask_token = 0;

  static void fields(auto& block, auto&& field) {
    field("first_operation", block.first_operation);
    field("size", block.size);
    field("mask_token", block.mask_token);
  }
};

struct DraftHead {
  std::int32_t first_operation = 0;
  Value logits;  // of the same form as the model's
  std::optional<GuessChain> chain;
  std::optional<GuessBlock> block;

  static void fields(auto& head, auto&& field) {
    field("first_operation", head.first_operation);
    field("logits", head.logits);
    field("chain", head.chain);
    field("block", head.block);
  }
};

}  // namespace trtstack
