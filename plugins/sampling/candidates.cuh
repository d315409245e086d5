// The tokens of a row that are still in the running, and the cuts that thin them out.
//
// Candidates are the tokens at or above a floor. They are read from the row, skipping segments
// whose largest logit is below the floor, until few enough are left to be listed in shared memory.
// Their order varies from run to run, so all that is computed from them is a maximum or an integer
// sum. The whole block makes each call together.
#pragma once

#include <cstdint>

#include "sampling/summary.cuh"

namespace trtstack::cuda::sampling {

inline constexpr int kFinishThreads = 256;
inline constexpr int kFinishWarps = kFinishThreads / kWarpSize;
inline constexpr int kListCapacity = 2048;
inline constexpr int kDigitBits = 10;
inline constexpr int kBins = 1 << kDigitBits;

// A count of tokens, or their mass in fixed point.
using Weight = unsigned long long;

// The block's shared memory. The ordered key of each segment's largest logit follows it.
struct alignas(16) FinishScratch {
  float staged[kFinishWarps][kSegmentTokens];
  Ranked list[kListCapacity];
  // Two words for each Weight, since shared memory has no native 64-bit addition.
  unsigned bins_low[kBins];
  unsigned bins_high[kBins];
  Weight partials[kFinishWarps];
  unsigned list_size;
};

class Candidates {
 public:
  enum Logits { kRaw, kAdjusted };

  // A banned token is never drawn, but may be among a row's raw alternatives.
  __device__ Candidates(const Row& row, const Summary* summaries, Logits logits, float largest)
      : row_(row),
        scratch_(*shared_memory<FinishScratch>()),
        segment_keys_(reinterpret_cast<std::uint32_t*>(&scratch_ + 1)),
        is_adjusted_(logits == kAdjusted && row.is_adjusted()),
        floor_(ordered_key(logits == kRaw ? -INFINITY : -FLT_MAX)),
        ceiling_(ordered_key(largest)) {
    for (int i = threadIdx.x; i < row.num_segments(); i += kFinishThreads) {
      segment_keys_[i] =
          ordered_key((logits == kRaw ? summaries[i].raw : summaries[i].adjusted).max);
    }
    __syncthreads();
  }

  // Calls visit(ranked) in some thread, once for each candidate.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    if (list_size_ == kNone) {
      for_each_in_row(visit);
      return;
    }
    for (int i = threadIdx.x; i < list_size_; i += kFinishThreads) {
      if (scratch_.list[i] >> 32U >= floor_) visit(scratch_.list[i]);
    }
  }

  template <typename Combine, typename Measure>
  __device__ unsigned long long reduce(Combine combine, Measure measure) const {
    unsigned long long result = 0;
    for_each([&](Ranked ranked) { result = combine(result, measure(ranked)); });
    return block_reduce(result, combine, scratch_.partials);
  }

  __device__ void drop_below(float logit) { floor_ = max(floor_, ordered_key(logit)); }

  // Keeps the `count` largest, and their equals.
  __device__ void keep_count(int count) {
    floor_ = max(floor_, nth_largest_segment_key(count));
    keep_weight(count, [](float /*logit*/) { return Weight{1}; });
  }

  // Keeps the fewest largest whose weigh(logit) adds up to `target`, and their equals; or all, if
  // they fall short. A radix select: each round finds the next digit of the last one's key.
  template <typename Weigh>
  __device__ void keep_weight(Weight target, Weigh weigh) {
    std::uint32_t top = ceiling_;
    for (int round = 0; floor_ < top; ++round) {
      if (round < 2 && list_size_ == kNone) try_to_list();  // later rounds drop few more
      const int shift = max(0, 32 - __clz(top - floor_) - kDigitBits);
      fill_bins(top, shift, weigh);
      const int bin = find_bin(target);
      if (bin == kNone) return;
      top -= static_cast<std::uint32_t>(bin) << shift;
      floor_ = top - min(top - floor_, (1U << shift) - 1);
    }
  }

 private:
  template <typename Visit>
  __device__ void for_each_in_row(Visit visit) const {
    const int warp = threadIdx.x / kWarpSize;
    float* staged = scratch_.staged[warp];
    for (int segment = warp; segment < row_.num_segments(); segment += kFinishWarps) {
      if (segment_keys_[segment] < floor_) continue;
      LaneLogits values;
      row_.load(segment, values);
      stage(values, staged);
      if (is_adjusted_) row_.adjust(segment, staged);
      __syncwarp();
      const int first_token = segment * kSegmentTokens;
      const int size = min(kSegmentTokens, row_.vocab_size - first_token);
      for (int i = threadIdx.x % kWarpSize; i < size; i += kWarpSize) {
        if (ordered_key(staged[i]) >= floor_) visit(rank(staged[i], first_token + i));
      }
      __syncwarp();
    }
  }

  __device__ void try_to_list() {
    if (threadIdx.x == 0) scratch_.list_size = 0;
    __syncthreads();
    bool overflowed = false;
    for_each_in_row([&](Ranked ranked) {
      if (overflowed) return;
      const unsigned slot = atomicAdd(&scratch_.list_size, 1U);
      overflowed = slot >= kListCapacity;
      if (!overflowed) scratch_.list[slot] = ranked;
    });
    if (!__syncthreads_or(overflowed)) list_size_ = static_cast<int>(scratch_.list_size);
  }

  // At least `count` tokens reach this key. It is 0 if there are fewer segments than that.
  __device__ std::uint32_t nth_largest_segment_key(int count) const {
    Weight found = 0;
    for (int own = threadIdx.x; own < row_.num_segments(); own += kFinishThreads) {
      const std::uint32_t key = segment_keys_[own];
      int reaching = 0;
      for (int i = 0; i < row_.num_segments(); ++i) reaching += segment_keys_[i] >= key ? 1 : 0;
      if (reaching >= count) found = Max{}(found, Weight{key});
    }
    return static_cast<std::uint32_t>(block_reduce(found, Max{}, scratch_.partials));
  }

  // Bin b gets the weight of the keys whose distance below `top`, shifted, is b.
  template <typename Weigh>
  __device__ void fill_bins(std::uint32_t top, int shift, Weigh weigh) {
    for (int bin = threadIdx.x; bin < kBins; bin += kFinishThreads) {
      scratch_.bins_low[bin] = scratch_.bins_high[bin] = 0;
    }
    __syncthreads();
    for_each([&](Ranked ranked) {
      const auto key = static_cast<std::uint32_t>(ranked >> 32U);
      if (key > top) return;
      const std::uint32_t bin = (top - key) >> shift;
      const Weight weight = weigh(score_of(ranked));
      const unsigned old_low = atomicAdd(&scratch_.bins_low[bin], static_cast<unsigned>(weight));
      const auto high = static_cast<unsigned>((weight + old_low) >> 32U);  // with the carry
      if (high != 0) atomicAdd(&scratch_.bins_high[bin], high);
    });
    __syncthreads();
  }

  // The first bin at which the running sum reaches `target`, or kNone. Takes the weight of the
  // bins before it off `target`.
  __device__ int find_bin(Weight& target) const {
    constexpr int kOwnBins = kBins / kFinishThreads;
    const int first_bin = threadIdx.x * kOwnBins;
    Weight weights[kOwnBins];
    Weight own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      weights[i] =
          Weight{scratch_.bins_high[first_bin + i]} << 32U | scratch_.bins_low[first_bin + i];
      own += weights[i];
    }

    Weight before = sum_over_earlier_threads(own);
    Weight found = 0;  // what is left of the target, then the bin
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      if (before < target && before + weights[i] >= target) {
        found = (target - before) << kDigitBits | (first_bin + i);
      }
      before += weights[i];
    }
    found = block_reduce(found, Max{}, scratch_.partials);
    target = found >> kDigitBits;
    return found == 0 ? kNone : static_cast<int>(found % kBins);
  }

  __device__ Weight sum_over_earlier_threads(Weight own) const {
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    Weight sum = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Weight earlier = __shfl_up_sync(kFullWarp, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    if (lane == kWarpSize - 1) scratch_.partials[warp] = sum;
    __syncthreads();
    for (int i = 0; i < warp; ++i) sum += scratch_.partials[i];
    __syncthreads();
    return sum - own;
  }

  const Row& row_;
  FinishScratch& scratch_;
  std::uint32_t* const segment_keys_;
  const bool is_adjusted_;
  std::uint32_t floor_;
  const std::uint32_t ceiling_;
  int list_size_ = kNone;
};

}  // namespace trtstack::cuda::sampling
