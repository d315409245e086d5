#include "fake_model.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace trtstack::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void add_noise_to_top_k(std::vector<float>& scores, const SampleSpec& spec) {
  std::vector<float> descending = scores;
  std::ranges::sort(descending, std::greater{});
  const float cut =
      descending[(spec.top_k > 0 ? std::min(spec.top_k, kVocabSize) : kVocabSize) - 1];
  for (TokenId token = 0; token < kVocabSize; ++token) {
    float& score = scores[token];
    score =
        score < cut ? -kInfinity : score / spec.temperature + gumbel_noise(noise_key(spec), token);
  }
}

}  // namespace

std::uint64_t next_state(TokenId token, std::int32_t position, const std::vector<KvPoolInfo>& pools,
                         const SlotReader& read, bool is_long) {
  if (token == kPoisonToken) return kNanState;
  std::uint64_t state = mix_bits(position * kVocabSize + token) + (is_long ? 1 : 0);
  for (std::size_t g = 0; g < pools.size(); ++g) {
    const std::int32_t first = std::max(0, position + 1 - pools[g].window.value_or(position + 1));
    for (std::int32_t earlier = first; earlier < position; ++earlier) {
      const std::uint64_t slot = read(g, earlier);
      if (slot == kNanState) return kNanState;
      state = mix_bits(state ^ slot);
    }
  }
  return state;
}

std::uint64_t slot_value(std::uint64_t state, std::size_t group) {
  return state == kNanState ? kNanState : mix_bits(state + group);
}

std::vector<float> logits_of(std::uint64_t state) {
  std::vector<float> logits(kVocabSize, std::numeric_limits<float>::quiet_NaN());
  if (state == kNanState) return logits;
  for (TokenId token = 0; token < kVocabSize; ++token) {
    logits[token] = static_cast<float>(mix_bits(state + token) >> 40U) * 0x1p-22F - 2;
  }
  logits[kPoisonToken] = -1000;
  return logits;
}

std::vector<float> log_softmax(const std::vector<float>& logits, const std::vector<float>& edited) {
  const float largest = std::ranges::max(logits);
  float sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  std::vector<float> log_probs = edited.empty() ? logits : edited;
  for (float& value : log_probs) value = value - largest - std::log(sum);
  return log_probs;
}

SampledToken sample(const std::vector<float>& logits, const SampleSpec& spec,
                    std::span<const TokenAdjustment> adjustments) {
  if (std::isnan(logits.front())) return {.status = SampleStatus::kNonFiniteLogits};
  TokenId token = spec.given_token;
  if (token == kNone) {
    std::vector<float> scores = logits;
    for (const TokenAdjustment& entry : adjustments) {
      scores[entry.token] = adjust_logit(scores[entry.token], entry, spec);
    }
    if (std::ranges::max(scores) == -kInfinity) return {.status = SampleStatus::kNoTokenAllowed};
    if (spec.temperature > 0) add_noise_to_top_k(scores, spec);
    token = static_cast<TokenId>(std::ranges::max_element(scores) - scores.begin());
  }
  return {.token = token, .log_prob = spec.want_log_prob ? log_softmax(logits)[token] : 0};
}

std::vector<Alternative> likeliest(const std::vector<float>& logits, std::int32_t count) {
  if (count == 0 || std::isnan(logits.front())) return std::vector<Alternative>(count);
  const std::vector<float> log_probs = log_softmax(logits);
  std::vector<Alternative> all;
  for (TokenId token = 0; token < kVocabSize; ++token) all.push_back({token, log_probs[token]});
  std::ranges::stable_sort(all, std::greater{}, &Alternative::log_prob);
  all.resize(count);
  return all;
}

}  // namespace trtstack::testing
