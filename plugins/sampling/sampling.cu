// Two kernels. The first spreads each row over many warps, reads it once, and leaves a Summary for
// each segment. The second gives each sample a block, which merges the summaries and returns to
// the logits only for top-k, top-p, min-p and alternatives.
#include <stdexcept>
#include <string>

#include "common/launch.cuh"
#include "sampling/candidates.cuh"
#include "sampling/sampling.h"

namespace trtstack::cuda {
namespace sampling {
namespace {

constexpr int kSummaryWarps = 4;

// A whole row's mass must fit a Weight with kDigitBits to spare.
constexpr int kMaxVocabSize = 1 << 20;
constexpr float kMassOfBest = 0x1p33F;

__global__ void __launch_bounds__(kSummaryWarps* kWarpSize)
    summarize_segments(const SamplingArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const int num_segments = ceil_div(arguments.vocab_size, kSegmentTokens);
  const int blocks_per_sample = ceil_div(num_segments, kSummaryWarps);
  const int warp = threadIdx.x / kWarpSize;
  const std::int64_t sample = blockIdx.x / blocks_per_sample;
  const int segment = blockIdx.x % blocks_per_sample * kSummaryWarps + warp;
  const SampleSpec spec = arguments.specs[sample];
  if (spec.output < 0 || segment >= num_segments) return;

  const Row row(arguments, spec);
  const Summary summary = summarize(row, segment, shared_memory<float>() + warp * kSegmentTokens);
  if (threadIdx.x % kWarpSize == 0) {
    static_cast<Summary*>(arguments.workspace)[sample * num_segments + segment] = summary;
  }
}

// Combines measure(summary) over a row's segments, in an order that the vocabulary's size fixes.
template <typename T, typename Combine, typename Measure>
__device__ T merge(const Row& row, const Summary* summaries, T none, Combine combine,
                   Measure measure) {
  T result = none;
  for (int i = threadIdx.x % kWarpSize; i < row.num_segments(); i += kWarpSize) {
    result = combine(result, T{measure(summaries[i])});
  }
  return warp_reduce(result, combine);
}

// Turns a raw logit into its log-probability.
class LogSoftmax {
 public:
  __device__ LogSoftmax(const Row& row, const Summary* summaries) {
    largest_ = merge(row, summaries, -INFINITY, Max{}, [](const Summary& s) { return s.raw.max; });
    log_sum_ = logf(merge(row, summaries, 0.0F, Sum{}, [this](const Summary& s) {
      return s.raw.sum * relative_mass(s.raw.max, largest_, 1);
    }));
  }

  __device__ float largest() const { return largest_; }

  __device__ float operator()(float logit) const {
    return logit > -INFINITY ? logit - largest_ - log_sum_ : logit;
  }

 private:
  float largest_;
  float log_sum_;
};

__device__ int draw_from_summaries(const Row& row, const Summary* summaries, float largest) {
  const bool greedy = row.spec.temperature == 0;
  return token_of(merge(row, summaries, kNobody, Max{}, [&](const Summary& s) {
    if (greedy) return s.adjusted.max == largest ? s.choice : kNobody;
    if (s.choice == kNobody) return kNobody;
    const float offset = (s.adjusted.max - largest) * row.inverse_temperature();
    return rank(score_of(s.choice) + offset, token_of(s.choice));
  }));
}

__device__ void keep_top_p(const Row& row, const Summary* summaries, float largest,
                           Candidates& candidates) {
  const float scale = row.inverse_temperature();
  const auto weigh = [&](float logit, float tokens = 1) {
    return static_cast<Weight>(relative_mass(logit, largest, scale) * tokens * kMassOfBest + 0.5F);
  };
  const Weight total =
      row.has_top_k()
          ? candidates.reduce(Sum{}, [&](Ranked token) { return weigh(score_of(token)); })
          : merge(row, summaries, Weight{0}, Sum{},
                  [&](const Summary& s) { return weigh(s.adjusted.max, s.adjusted.sum); });
  // All tokens with less mass than this hold, together, under half of what the cut drops.
  const float negligible =
      0.5F * (1 - row.spec.top_p) * static_cast<float>(total) / kMassOfBest / row.vocab_size;
  candidates.drop_below(largest + logf(negligible) / scale);
  const auto target =
      static_cast<Weight>(ceil(double{row.spec.top_p} * static_cast<double>(total)));
  candidates.keep_weight(Max{}(target, Weight{1}), weigh);
}

__device__ int draw_after_cuts(const Row& row, const Summary* summaries, float largest) {
  Candidates candidates(row, summaries, Candidates::kAdjusted, largest);
  if (row.has_top_k()) candidates.keep_count(row.spec.top_k);
  if (row.spec.top_p < 1) keep_top_p(row, summaries, largest, candidates);

  const float scale = row.inverse_temperature();
  const float lowest = logf(row.spec.min_p);
  candidates.drop_below(largest + lowest / scale);
  const std::uint64_t key = noise_key(row.spec);
  return token_of(candidates.reduce(Max{}, [&](Ranked token) {
    const float scaled = (score_of(token) - largest) * scale;
    return scaled >= lowest ? rank_with_noise(scaled, key, token_of(token)) : kNobody;
  }));
}

__device__ SampledToken choose_token(const Row& row, const Summary* summaries) {
  if (merge(row, summaries, 0, Sum{}, [](const Summary& s) { return s.has_non_finite; }) > 0) {
    return {.status = SampleStatus::kNonFiniteLogits};
  }
  if (row.spec.given_token != kNone) return {.token = row.spec.given_token};
  const float largest =
      merge(row, summaries, -INFINITY, Max{}, [](const Summary& s) { return s.adjusted.max; });
  if (largest == -INFINITY) return {.status = SampleStatus::kNoTokenAllowed};
  if (row.spec.temperature > 0 && row.has_cuts()) {
    return {.token = draw_after_cuts(row, summaries, largest)};
  }
  return {.token = draw_from_summaries(row, summaries, largest)};
}

__device__ void list_alternatives(const Row& row, const Summary* summaries,
                                  const LogSoftmax& log_softmax, Alternative* alternatives) {
  Candidates candidates(row, summaries, Candidates::kRaw, log_softmax.largest());
  candidates.keep_count(row.spec.num_alternatives);
  Ranked last = ~kNobody;
  for (int i = 0; i < row.spec.num_alternatives; ++i) {
    last =
        candidates.reduce(Max{}, [last](Ranked token) { return token < last ? token : kNobody; });
    if (threadIdx.x == 0) alternatives[i] = {token_of(last), log_softmax(score_of(last))};
  }
}

__global__ void __launch_bounds__(kFinishThreads)
    finish_samples(const SamplingArguments arguments) {
  allow_next_kernel();
  wait_for_previous_kernel();
  const std::int64_t sample = blockIdx.x;
  const SampleSpec spec = arguments.specs[sample];
  if (spec.output < 0) return;
  const Row row(arguments, spec);
  const auto* summaries = static_cast<Summary*>(arguments.workspace) + sample * row.num_segments();

  SampledToken result = choose_token(row, summaries);
  if (row.needs_log_probs()) {
    const bool succeeded = result.status == SampleStatus::kOk;
    const LogSoftmax log_softmax(row, summaries);
    if (succeeded && spec.want_log_prob) result.log_prob = log_softmax(row.logits[result.token]);
    if (spec.num_alternatives > 0) {
      Alternative* alternatives = arguments.alternatives + arguments.first_alternatives[sample];
      if (succeeded) {
        list_alternatives(row, summaries, log_softmax, alternatives);
      } else if (static_cast<int>(threadIdx.x) < spec.num_alternatives) {
        alternatives[threadIdx.x] = {};
      }
    }
  }
  if (threadIdx.x == 0) arguments.results[sample] = result;
}

}  // namespace
}  // namespace sampling

std::size_t sampling_workspace_bytes(int num_samples, int vocab_size) {
  return sizeof(sampling::Summary) * num_samples * ceil_div(vocab_size, sampling::kSegmentTokens);
}

void sample(const SamplingArguments& arguments, cudaStream_t stream) {
  using namespace sampling;
  if (arguments.vocab_size < 1 || arguments.vocab_size > kMaxVocabSize) {
    throw std::invalid_argument("sampling takes a vocabulary of 1 to " +
                                std::to_string(kMaxVocabSize) + " tokens, not " +
                                std::to_string(arguments.vocab_size));
  }
  if (arguments.num_samples == 0) return;
  const unsigned num_samples = arguments.num_samples;
  const unsigned num_segments = ceil_div(arguments.vocab_size, kSegmentTokens);
  launch(summarize_segments,
         {num_samples * ceil_div(num_segments, kSummaryWarps), kSummaryWarps * kWarpSize,
          kSummaryWarps * kSegmentTokens * sizeof(float)},
         stream, arguments);
  // The compiler reads the word of each segment 16 bytes at a time, so it may pass the last.
  const std::size_t segment_bytes = num_segments * sizeof(std::uint32_t) + sizeof(uint4);
  launch(finish_samples, {num_samples, kFinishThreads, sizeof(FinishScratch) + segment_bytes},
         stream, arguments);
}

}  // namespace trtstack::cuda
