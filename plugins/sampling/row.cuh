// One sample's row of logits, which a warp reads a segment at a time.
#pragma once

#include <cfloat>
#include <cstdint>

#include "common/numeric.cuh"
#include "common/ptx.cuh"
#include "common/reduce.cuh"
#include "sampling/sampling.h"

namespace trtstack::cuda::sampling {

inline constexpr int kLaneTokens = 32;
inline constexpr int kSegmentTokens = kWarpSize * kLaneTokens;

// A lane's share of a segment. Tokens past the vocabulary's end are -infinity.
using LaneLogits = float[kLaneTokens];

// Where element `i` of this lane's LaneLogits lies in its segment: four in a row, for wide loads.
__device__ __forceinline__ int segment_offset(int i) {
  return i / 4 * (4 * kWarpSize) + static_cast<int>(threadIdx.x % kWarpSize) * 4 + i % 4;
}

// Orders as the floats do, with both zeros equal.
__device__ __forceinline__ std::uint32_t ordered_key(float value) {
  const auto bits = bit_cast<std::uint32_t>(value == 0 ? 0.0F : value);
  return bits >> 31U != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float key_value(std::uint32_t key) {
  return bit_cast<float>(key >> 31U != 0 ? key & 0x7FFFFFFFU : ~key);
}

// A token with its score. The higher score is the greater, and then the lower id.
using Ranked = unsigned long long;
inline constexpr Ranked kNobody = 0;

__device__ __forceinline__ Ranked rank(float score, int token) {
  return Ranked{ordered_key(score)} << 32U | ~static_cast<std::uint32_t>(token);
}

__device__ __forceinline__ float score_of(Ranked ranked) { return key_value(ranked >> 32U); }

__device__ __forceinline__ int token_of(Ranked ranked) { return static_cast<int>(~ranked); }

class Row {
 public:
  __device__ Row(const SamplingArguments& arguments, const SampleSpec& sample_spec)
      : spec(sample_spec),
        logits(arguments.logits + spec.output * arguments.row_stride),
        vocab_size(arguments.vocab_size),
        adjustments_(arguments.adjustments),
        masks_(arguments.masks),
        input_token_(spec.count_input_token ? arguments.tokens[arguments.output_rows[spec.output]]
                                            : kNone) {}

  __device__ int num_segments() const { return ceil_div(vocab_size, kSegmentTokens); }

  __device__ bool needs_log_probs() const {
    return spec.want_log_prob || spec.num_alternatives > 0;
  }

  __device__ bool is_adjusted() const {
    return spec.num_adjustments > 0 || spec.count_input_token || spec.first_mask_word != kNone;
  }

  __device__ bool has_top_k() const { return spec.top_k > 0 && spec.top_k < vocab_size; }

  __device__ bool has_cuts() const { return has_top_k() || spec.top_p < 1 || spec.min_p > 0; }

  // Differences of logits are scaled, never the logits, so that no temperature overflows.
  __device__ float inverse_temperature() const { return fminf(1 / spec.temperature, FLT_MAX); }

  __device__ void load(int segment, LaneLogits& values) const {
    const float* first = logits + segment * kSegmentTokens;
    const int size = vocab_size - segment * kSegmentTokens;
    if (size >= kSegmentTokens && reinterpret_cast<std::uintptr_t>(first) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < kLaneTokens; i += 4) {
        const uint4 words = load_streaming(first + segment_offset(i));
        values[i] = bit_cast<float>(words.x);
        values[i + 1] = bit_cast<float>(words.y);
        values[i + 2] = bit_cast<float>(words.z);
        values[i + 3] = bit_cast<float>(words.w);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        values[i] = segment_offset(i) < size ? first[segment_offset(i)] : -INFINITY;
      }
    }
  }

  // Applies the adjustments and the mask to a segment in shared memory. The whole warp calls it.
  __device__ void adjust(int segment, float* staged) const {
    const int first_token = segment * kSegmentTokens;
    __syncwarp();
    apply_adjustments(first_token, staged);
    __syncwarp();
    if (spec.first_mask_word != kNone) apply_mask(first_token, staged);
    __syncwarp();
  }

  const SampleSpec spec;
  const float* const logits;
  const int vocab_size;

 private:
  // Skips adjustments below `token`, all but at most a warp's worth, by a 32-way search.
  __device__ int skip_adjustments_below(int token) const {
    const int lane = threadIdx.x % kWarpSize;
    int first = spec.first_adjustment;
    const int end = first + spec.num_adjustments;
    for (int span = spec.num_adjustments; span > kWarpSize;) {
      span = ceil_div(span, kWarpSize);
      const int probe = first + (lane + 1) * span - 1;
      const bool below = probe < end && adjustments_[probe].token < token;
      first += span * __popc(__ballot_sync(kFullWarp, below));
    }
    return first;
  }

  __device__ void apply_adjustments(int first_token, float* staged) const {
    const auto apply = [&](TokenAdjustment adjustment) {
      const auto offset = static_cast<unsigned>(adjustment.token - first_token);
      if (offset >= kSegmentTokens) return;
      if (adjustment.token == input_token_) ++adjustment.times_generated;
      staged[offset] = fminf(adjust_logit(staged[offset], adjustment, spec), FLT_MAX);
    };
    const int lane = threadIdx.x % kWarpSize;
    const int end = spec.first_adjustment + spec.num_adjustments;
    bool input_is_listed = false;
    for (int i = skip_adjustments_below(first_token) + lane; i < end; i += kWarpSize) {
      const TokenAdjustment adjustment = adjustments_[i];
      if (adjustment.token >= first_token + kSegmentTokens) break;
      input_is_listed |= adjustment.token == input_token_;
      apply(adjustment);
    }
    if (!__any_sync(kFullWarp, input_is_listed) && lane == 0) apply({.token = input_token_});
  }

  __device__ void apply_mask(int first_token, float* staged) const {
    const int lane = threadIdx.x % kWarpSize;
    const int word = first_token / 32 + lane;
    const std::uint32_t own = word * 32 < vocab_size ? masks_[spec.first_mask_word + word] : 0;
    for (int i = 0; i < kLaneTokens; ++i) {
      const std::uint32_t allowed = __shfl_sync(kFullWarp, own, i);
      if ((allowed >> lane & 1U) == 0) staged[i * kWarpSize + lane] = -INFINITY;
    }
  }

  const TokenAdjustment* const adjustments_;
  const std::uint32_t* const masks_;
  const int input_token_;
};

// Writes a lane's share to the segment's copy in shared memory.
__device__ __forceinline__ void stage(const LaneLogits& values, float* staged) {
#pragma unroll
  for (int i = 0; i < kLaneTokens; i += 4) {
    *reinterpret_cast<float4*>(staged + segment_offset(i)) = {values[i], values[i + 1],
                                                              values[i + 2], values[i + 3]};
  }
}

}  // namespace trtstack::cuda::sampling
