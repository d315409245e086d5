#include "backends/cpu/sampler.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace trtstack::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// `value` must occur. Runs that lack it are passed over by a loop that vectorizes.
std::int32_t first_index_of(const float* row, int count, float value) {
  constexpr int kRun = 64;
  int start = 0;
  for (; start + kRun < count; start += kRun) {
    int matches = 0;
    for (int i = 0; i < kRun; ++i) matches += row[start + i] == value ? 1 : 0;
    if (matches != 0) break;
  }
  return static_cast<std::int32_t>(std::find(row + start, row + count, value) - row);
}

// Fills `best` with the largest logits, in order.
void find_likeliest(const float* logits, int count, std::span<Alternative> best) {
  if (best.empty()) return;
  const auto insert = [&](int token, std::size_t place) {
    for (; place > 0 && logits[token] > best[place - 1].log_prob; --place) {
      best[place] = best[place - 1];
    }
    best[place] = {token, logits[token]};
  };
  const auto size = static_cast<int>(best.size());
  for (int token = 0; token < size; ++token) insert(token, token);
  for (int token = size; token < count; ++token) {
    if (logits[token] > best.back().log_prob) insert(token, size - 1);
  }
}

// Bounds gumbel_noise without its logarithms. With n leading ones in the random bits, 1 - uniform
// is at least 2^-(n + 1), and the noise is below -log(1 - uniform).
float noise_bound(std::uint64_t key, std::int32_t token) {
  constexpr float kAboveLog2 = 0.7F;
  const int ones = std::countl_one(mix_bits(key ^ static_cast<std::uint64_t>(token)));
  return static_cast<float>(ones + 1) * kAboveLog2;
}

// The best score is 0.
std::int32_t draw(const float* scores, int count, float cut, std::uint64_t key) {
  std::int32_t winner = first_index_of(scores, count, 0);
  float record = gumbel_noise(key, winner);
  cut = std::max(cut, record - kMaxGumbelNoise);
  for (std::int32_t token = 0; token < count; ++token) {
    if (!(scores[token] >= cut) || scores[token] + noise_bound(key, token) < record) continue;
    const float sum = scores[token] + gumbel_noise(key, token);
    if (sum > record || (sum == record && token < winner)) {
      record = sum;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

Sampler::Sampler(const KernelSet& kernels, int vocab_size, HostMemory& memory)
    : kernels_(kernels), vocab_size_(vocab_size) {
  scores_.reserve(memory, vocab_size);
  weights_.reserve(memory, vocab_size);
  candidates_.reserve(memory, vocab_size);
}

SampledToken Sampler::sample(const float* logits, const SampleSpec& spec, const Batch& batch,
                             std::int32_t input_token, std::span<Alternative> alternatives) {
  std::ranges::fill(alternatives, Alternative{});
  const float largest = kernels_.maximum(logits, vocab_size_);
  if (!(largest < kInfinity)) return {.status = SampleStatus::kNonFiniteLogits};
  if (largest == -kInfinity) return {.status = SampleStatus::kNoTokenAllowed};

  SampledToken result = spec.given_token != kNone
                            ? SampledToken{.token = spec.given_token}
                            : choose(logits, largest, spec, batch, input_token);
  if (result.status != SampleStatus::kOk || (!spec.want_log_prob && alternatives.empty())) {
    return result;
  }
  const float log_total =
      std::log(kernels_.exponentiate(logits, vocab_size_, largest, weights_.data()));
  if (spec.want_log_prob) result.log_prob = logits[result.token] - largest - log_total;
  find_likeliest(logits, vocab_size_, alternatives);
  for (Alternative& alternative : alternatives) {
    alternative.log_prob = alternative.log_prob - largest - log_total;
  }
  return result;
}

SampledToken Sampler::choose(const float* logits, float largest, const SampleSpec& spec,
                             const Batch& batch, std::int32_t input_token) {
  if (spec.num_adjustments > 0 || spec.count_input_token || spec.first_mask_word != kNone) {
    logits = adjust(logits, spec, batch, input_token);
    largest = kernels_.maximum(logits, vocab_size_);
    if (largest == -kInfinity) return {.status = SampleStatus::kNoTokenAllowed};
    if (std::isnan(largest)) return {.status = SampleStatus::kNonFiniteLogits};
  }
  // A bias or penalty that overflows leaves nothing to chance either.
  if (spec.temperature == 0 || largest == kInfinity) {
    return {.token = first_index_of(logits, vocab_size_, largest)};
  }
  // Subtracting first keeps a tiny temperature from overflowing the best scores.
  float* scores = scores_.data();
  std::transform(logits, logits + vocab_size_, scores,
                 [largest, temperature = spec.temperature](float logit) {
                   return (logit - largest) / temperature;
                 });
  return {.token = draw(scores, vocab_size_, find_cut(scores, spec), noise_key(spec))};
}

const float* Sampler::adjust(const float* logits, const SampleSpec& spec, const Batch& batch,
                             std::int32_t input_token) {
  float* adjusted = scores_.data();
  std::copy_n(logits, vocab_size_, adjusted);
  TokenAdjustment input{.token = input_token};
  for (const TokenAdjustment& adjustment :
       std::span(batch.adjustments).subspan(spec.first_adjustment, spec.num_adjustments)) {
    adjusted[adjustment.token] = adjust_logit(logits[adjustment.token], adjustment, spec);
    if (adjustment.token == input_token) input = adjustment;
  }
  if (spec.count_input_token) {
    ++input.times_generated;
    adjusted[input_token] = adjust_logit(logits[input_token], input, spec);
  }
  if (spec.first_mask_word != kNone) {
    const std::uint32_t* mask = &batch.masks[spec.first_mask_word];
    for (int token = 0; token < vocab_size_; ++token) {
      const bool allowed = ((mask[token / 32] >> (static_cast<unsigned>(token) % 32)) & 1U) != 0;
      adjusted[token] = allowed ? adjusted[token] : -kInfinity;
    }
  }
  return adjusted;
}

// The lowest score that top_k, top_p and min_p keep. Scores are relative to the best.
float Sampler::find_cut(const float* scores, const SampleSpec& spec) {
  float cut = kLowest;
  if (spec.top_k > 0 && spec.top_k < vocab_size_) {
    cut = lowest_needed(gather(scores, cut), spec.top_k);
  }
  if (spec.top_p < 1) {
    const bool keeps_all = cut == kLowest;
    double total = 0;
    if (keeps_all) {
      total = kernels_.exponentiate(scores, vocab_size_, 0, weights_.data());
      // All the tokens below this hold less than half of the mass that may be dropped.
      cut = std::log((1 - spec.top_p) / static_cast<float>(2 * vocab_size_));
    }
    const std::span<Candidate> candidates = gather(scores, cut);
    for (Candidate& candidate : candidates) {
      candidate.weight = std::exp(-std::bit_cast<float>(candidate.depth));
      if (!keeps_all) total += candidate.weight;
    }
    cut = lowest_needed(candidates, total * spec.top_p);
  }
  return spec.min_p > 0 ? std::max(cut, std::log(spec.min_p)) : cut;
}

// The scores of at least `floor`, with a weight of 1 each.
std::span<Sampler::Candidate> Sampler::gather(const float* scores, float floor) {
  Candidate* candidates = candidates_.data();
  std::size_t count = 0;
  for (const float score : std::span(scores, vocab_size_)) {
    candidates[count] = {std::bit_cast<std::uint32_t>(std::abs(score)), 1};
    count += score >= floor ? 1 : 0;
  }
  return {candidates, count};
}

// The lowest score among the fewest best candidates that have `weight` between them, or among all
// if they have less. A radix selection: each pass keeps only the bucket where the weight is
// reached.
float Sampler::lowest_needed(std::span<Candidate> candidates, double weight) {
  constexpr std::uint32_t kBuckets = 1U << 11U;
  for (const unsigned shift : {20U, 10U, 0U}) {
    const auto bucket_of = [shift](Candidate candidate) {
      return (candidate.depth >> shift) % kBuckets;
    };
    std::array<double, kBuckets> histogram{};
    for (const Candidate candidate : candidates)
      histogram[bucket_of(candidate)] += candidate.weight;
    std::uint32_t last = 0;
    double before_last = 0;
    double reached = 0;
    for (std::uint32_t bucket = 0; bucket < kBuckets && (reached < weight || reached == 0);
         ++bucket) {
      if (histogram[bucket] == 0) continue;
      last = bucket;
      before_last = reached;
      reached += histogram[bucket];
    }
    weight -= before_last;
    const auto is_other = [&](Candidate candidate) { return bucket_of(candidate) != last; };
    const auto others = std::remove_if(candidates.begin(), candidates.end(), is_other);
    candidates = candidates.first(others - candidates.begin());
  }
  return -std::bit_cast<float>(candidates.front().depth);
}

}  // namespace trtstack::cpu
