// A model whose K and V are hashes of all that a token attends to, so that one wrong slot changes
// every logit after it.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/runner.h"

namespace trtstack::testing {

inline constexpr std::int32_t kVocabSize = 24;
// As input it makes the state kNanState. It is never the likeliest token.
inline constexpr TokenId kPoisonToken = kVocabSize - 1;
// Spreads as NaN does: to whatever attends to it, and to the logits.
inline constexpr std::uint64_t kNanState = 0;

using SlotReader = std::function<std::uint64_t(std::size_t group, std::int32_t position)>;

std::uint64_t next_state(TokenId token, std::int32_t position, const std::vector<KvPoolInfo>& pools,
                         const SlotReader& read, bool is_long);
std::uint64_t slot_value(std::uint64_t state, std::size_t group);
std::vector<float> logits_of(std::uint64_t state);

// With `edited`, those in place of the logits, but still over the logits' sum.
std::vector<float> log_softmax(const std::vector<float>& logits,
                               const std::vector<float>& edited = {});
// As sampling_spec.h says, without top_p, min_p and masks.
SampledToken sample(const std::vector<float>& logits, const SampleSpec& spec,
                    std::span<const TokenAdjustment> adjustments);
std::vector<Alternative> likeliest(const std::vector<float>& logits, std::int32_t count);

}  // namespace trtstack::testing
