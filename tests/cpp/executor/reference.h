// What a request means, worked out for one sequence alone, with no scheduler, cache or batch.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/runner.h"
#include "trtstack/response.h"

namespace trtstack::testing {

inline constexpr TokenId kDefaultEndId = 2;  // for a guided request that names none

struct SoloRun {
  bool fails = false;
  Tokens generated;  // without the end token
  FinishReason finish_reason = FinishReason::kLength;
  std::vector<ScoredToken> scored_tokens;  // the end token's too
  std::vector<ScoredToken> scored_prompt;
  std::vector<float> context_logits;
  std::vector<float> generation_logits;
};

SoloRun run_solo(const Request& request, std::int32_t sequence_index,
                 const std::vector<KvPoolInfo>& pools, std::int32_t max_seq_len,
                 std::int32_t max_short_length = RunnerInfo().max_short_length);

struct SoloBeam {
  SoloRun run;
  float sum = 0;
  double score = 0;
};

struct SoloSearch {
  std::vector<std::vector<SoloBeam>> steps;  // the beams after 0, 1, ... tokens, best first
  bool fails = false;                        // at the next
};

// Every beam is computed from its first token at each step, and tries every token.
SoloSearch search_solo(const Request& request, const std::vector<KvPoolInfo>& pools,
                       std::int32_t max_seq_len, std::int32_t max_short_length);

}  // namespace trtstack::testing
