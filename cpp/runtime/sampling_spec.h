// What it means to sample a token. Plain data and arithmetic that host and device code share.
//
// From one row of float32 logits, a sampler
//   1. fails with kNonFiniteLogits if any is NaN or +infinity;
//   2. applies each TokenAdjustment (see adjust_logit), and drops tokens whose mask bit is clear;
//      it fails with kNoTokenAllowed if only -infinity is left;
//   3. if temperature is 0, takes the largest logit; otherwise divides by the temperature,
//   4. keeps the top_k largest, then of those the fewest largest that hold top_p of their mass,
//      then those at least min_p times as likely as the best; a cut never splits equal logits;
//   5. takes the largest sum of logit and gumbel_noise.
// Ties go to the lowest id. Log-probabilities come from the row as it was before step 2.
// A sampler never changes the logits, and its result depends on nothing else in the batch.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define TRTSTACK_HOST_DEVICE __host__ __device__
#else
#define TRTSTACK_HOST_DEVICE
#endif

namespace trtstack {

inline constexpr std::int32_t kMaxAlternatives = 64;
inline constexpr std::int32_t kNone = -1;

struct TokenAdjustment {
  std::int32_t token = 0;
  float bias = 0;  // -infinity bans the token
  std::int32_t times_generated = 0;
  bool in_prompt = false;
};

struct SampleSpec {
  std::int32_t output = 0;  // index into Batch::output_rows
  // A known token (of the prompt, say) to score instead of drawing one: steps 2 to 5 are skipped.
  std::int32_t given_token = kNone;

  float temperature = 0;
  std::int32_t top_k = 0;  // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  std::uint64_t seed = 0;
  std::int32_t position = 0;  // of the token being drawn, in its sequence

  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  // A range of Batch::adjustments, in ascending order of token, each token at most once.
  std::int32_t first_adjustment = 0;
  std::int32_t num_adjustments = 0;
  // The row's own input token was forwarded, so the adjustments cannot count it: the sampler
  // counts it as generated once more.
  bool count_input_token = false;
  // Index into Batch::masks of ceil(vocab / 32) words; bit t % 32 of word t / 32 allows token t.
  std::int32_t first_mask_word = kNone;

  bool want_log_prob = false;
  std::int32_t num_alternatives = 0;  // at most kMaxAlternatives and the vocabulary's size
};

enum class SampleStatus : std::int32_t { kOk, kNonFiniteLogits, kNoTokenAllowed };

struct SampledToken {
  std::int32_t token = 0;  // 0 on failure, so that a forwarded token is always a valid id
  float log_prob = 0;      // when asked for
  SampleStatus status = SampleStatus::kOk;
};

struct Alternative {
  std::int32_t token = 0;
  float log_prob = 0;
};

TRTSTACK_HOST_DEVICE inline float adjust_logit(float logit, const TokenAdjustment& adjustment,
                                               const SampleSpec& spec) {
  logit += adjustment.bias;
  if (adjustment.in_prompt || adjustment.times_generated > 0) {
    logit = logit > 0 ? logit / spec.repetition_penalty : logit * spec.repetition_penalty;
  }
  if (adjustment.times_generated > 0) {
    logit -= spec.presence_penalty +
             spec.frequency_penalty * static_cast<float>(adjustment.times_generated);
  }
  return logit;
}

// The SplitMix64 finalizer.
TRTSTACK_HOST_DEVICE inline std::uint64_t mix_bits(std::uint64_t x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

TRTSTACK_HOST_DEVICE inline std::uint64_t noise_key(const SampleSpec& spec) {
  return mix_bits(mix_bits(spec.seed) + static_cast<std::uint64_t>(spec.position));
}

// The noise lies inside this range, so a token further below the best than its width cannot win.
inline constexpr float kMinGumbelNoise = -2.82F;
inline constexpr float kMaxGumbelNoise = 16.64F;

// Counter-based: a function of seed, position and token alone.
TRTSTACK_HOST_DEVICE inline float gumbel_noise(std::uint64_t key, std::int32_t token) {
  const std::uint64_t bits = mix_bits(key ^ static_cast<std::uint64_t>(token));
  const float uniform = (static_cast<float>(bits >> 41U) + 0.5F) * 0x1p-23F;
  return -logf(-logf(uniform));
}

}  // namespace trtstack
