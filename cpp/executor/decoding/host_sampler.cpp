#include "executor/decoding/host_sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>
#include <vector>

#include "executor/guided/token_mask.h"

namespace trtstack {
namespace {

using FloatLimits = std::numeric_limits<float>;

// The lowest score that top_k, top_p and min_p keep. The best score is 0.
float lowest_kept(std::span<const float> scores, const SampleSpec& spec) {
  float cut = FloatLimits::lowest();
  std::vector<float> best;
  if (spec.top_k > 0 && spec.top_k < std::ssize(scores)) {
    best.resize(spec.top_k);
    std::ranges::partial_sort_copy(scores, best, std::greater{});
    cut = std::max(cut, best.back());
  }
  if (spec.top_p < 1) {
    // All the tokens below this hold less than half of the mass that may be dropped.
    const float negligible = std::log((1 - spec.top_p) / static_cast<float>(2 * scores.size()));
    double total = 0;
    best.clear();
    for (const float score : scores) {
      if (score < cut) continue;
      total += std::exp(score);
      if (score >= negligible) best.push_back(score);
    }
    std::ranges::sort(best, std::greater{});
    double mass = 0;
    for (const float score : best) {
      cut = score;
      mass += std::exp(score);
      if (mass >= total * spec.top_p) break;
    }
  }
  return spec.min_p > 0 ? std::max(cut, std::log(spec.min_p)) : cut;
}

}  // namespace

std::optional<TokenId> sample_on_host(std::span<float> logits, const Batch& batch) {
  const SampleSpec& spec = batch.samples.front();
  const auto vocab_size = static_cast<TokenId>(logits.size());
  for (const TokenAdjustment& adjustment : batch.adjustments) {
    float& logit = logits[adjustment.token];
    if (logit == -FloatLimits::infinity()) continue;
    logit = std::min(adjust_logit(logit, adjustment, spec), FloatLimits::max());
  }
  for (TokenId token = 0; !batch.masks.empty() && token < vocab_size; ++token) {
    const bool is_allowed = (batch.masks[token / 32] & TokenMask::bit_of(token)) != 0;
    if (!is_allowed) logits[token] = -FloatLimits::infinity();
  }
  auto winner = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
  const float largest = logits[winner];
  if (!(largest > -FloatLimits::infinity())) return {};
  if (spec.temperature == 0) return winner;

  for (float& logit : logits) logit = (logit - largest) / spec.temperature;
  const float cut = std::max(lowest_kept(logits, spec), kMinGumbelNoise - kMaxGumbelNoise);
  const std::uint64_t key = noise_key(spec);
  float record = -FloatLimits::infinity();
  for (TokenId token = 0; token < vocab_size; ++token) {
    if (logits[token] < cut) continue;
    if (const float sum = logits[token] + gumbel_noise(key, token); sum > record) {
      record = sum;
      winner = token;
    }
  }
  return winner;
}

}  // namespace trtstack
