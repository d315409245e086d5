// The first kernel's work: one pass over the logits, in which each warp sums up one segment.
#pragma once

#include "sampling/row.cuh"

namespace trtstack::cuda::sampling {

// The largest of some logits, and their sum of exp((logit - max) * scale).
struct Mass {
  float max = -INFINITY;
  float sum = 0;
};

struct alignas(16) Summary {
  Mass raw;       // scale 1, summed if log-probabilities are needed
  Mass adjusted;  // scale 1 / temperature, summed for top_p
  // The segment's choice, unless there are cuts. The score is relative to adjusted.max.
  Ranked choice = kNobody;
  bool has_non_finite = false;
};

__device__ __forceinline__ float segment_max(const LaneLogits& values) {
  float largest = values[0];
#pragma unroll
  for (int i = 1; i < kLaneTokens; ++i) largest = fmaxf(largest, values[i]);
  return warp_reduce(largest, Max{});
}

__device__ __forceinline__ float relative_mass(float logit, float largest, float scale) {
  return fast_exp2((logit - largest) * scale * kLog2E);
}

__device__ __forceinline__ float segment_sum(const LaneLogits& values, float largest, float scale) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) sum += relative_mass(values[i], largest, scale);
  sum = warp_reduce(sum, Sum{});
  return largest > -INFINITY ? sum : 0;
}

__device__ __forceinline__ Ranked choose_greedily(const LaneLogits& values, float largest,
                                                  int first_token) {
  int first = kLaneTokens;
#pragma unroll
  for (int i = kLaneTokens - 1; i >= 0; --i) first = values[i] == largest ? i : first;
  const Ranked own = first < kLaneTokens ? rank(0, first_token + segment_offset(first)) : kNobody;
  return warp_reduce(own, Max{});
}

// Ranks a token that is `scaled` below the best, with its noise.
__device__ __forceinline__ Ranked rank_with_noise(float scaled, std::uint64_t key, int token) {
  if (!(scaled >= kMinGumbelNoise - kMaxGumbelNoise)) return kNobody;
  return rank(scaled + gumbel_noise(key, token), token);
}

__device__ __forceinline__ Ranked choose_with_noise(const Row& row, const float* staged,
                                                    float largest, int first_token) {
  const std::uint64_t key = noise_key(row.spec);
  const float scale = row.inverse_temperature();
  Ranked best = kNobody;
#pragma unroll 4
  for (int i = threadIdx.x % kWarpSize; i < kSegmentTokens; i += kWarpSize) {
    best = Max{}(best, rank_with_noise((staged[i] - largest) * scale, key, first_token + i));
  }
  return warp_reduce(best, Max{});
}

// `staged` is the warp's own shared memory, with room for a segment.
__device__ __forceinline__ Summary summarize(const Row& row, int segment, float* staged) {
  LaneLogits values;
  row.load(segment, values);

  Summary summary;
  bool has_non_finite = false;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) has_non_finite |= !(values[i] < INFINITY);
  summary.has_non_finite = __any_sync(kFullWarp, has_non_finite);
  summary.raw.max = summary.adjusted.max = segment_max(values);
  if (row.needs_log_probs()) summary.raw.sum = segment_sum(values, summary.raw.max, 1);
  if (row.spec.given_token != kNone) return summary;

  if (row.is_adjusted()) {
    stage(values, staged);
    row.adjust(segment, staged);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) values[i] = staged[segment_offset(i)];
    summary.adjusted.max = segment_max(values);
  }

  const float largest = summary.adjusted.max;
  if (row.spec.temperature == 0) {
    summary.choice = choose_greedily(values, largest, segment * kSegmentTokens);
  } else if (!row.has_cuts()) {
    stage(values, staged);
    __syncwarp();
    summary.choice = choose_with_noise(row, staged, largest, segment * kSegmentTokens);
  } else if (row.spec.top_p < 1) {
    summary.adjusted.sum = segment_sum(values, largest, row.inverse_temperature());
  }
  return summary;
}

}  // namespace trtstack::cuda::sampling
