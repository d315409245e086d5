// Whether fetching beats recomputing: the measured rates, and the choice made from them.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <vector>

#include "kv_cache/kv_cache.h"

namespace trtstack {

using TierClock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Estimates closer than this are a tie. Fetching wins it, since it leaves the device to others.
inline constexpr double kTieSeconds = 0.02;
inline constexpr double kUnobtainable = std::numeric_limits<double>::infinity();

// Seconds for a unit of work, weighted towards the latest measurements.
class AverageRate {
 public:
  void add(double units, Seconds time) {
    constexpr double kKept = 0.8;
    units_ = kKept * units_ + units;
    seconds_ = kKept * seconds_ + time.count();
  }

  std::optional<double> seconds_for(double units) const {
    return units_ > 0 ? std::optional(units * seconds_ / units_) : std::nullopt;
  }

 private:
  double units_ = 0;
  double seconds_ = 0;
};

// Seconds for a unit of work: the median of the latest measurements, so that one hiccup does not
// put a tier out of use. They expire, so that a tier which was slow once gets another try.
class RecentRate {
 public:
  void add(double units, Seconds time);
  double seconds_per_unit() const;  // 0 with too few measurements

 private:
  std::deque<double> latest_;
  TierClock::time_point expiry_;
};

// The seconds that each block takes to fetch, or kUnobtainable: [block - first block][KV group].
using FetchCosts = std::vector<std::vector<double>>;

// How many whole blocks a sequence that has `first_block` of them should start with. It needs only
// the blocks in each group's window. With no `seconds_per_token`, it takes as many as it can.
std::int32_t choose_depth(const KvCache& cache, std::int32_t first_block, const FetchCosts& costs,
                          std::optional<double> seconds_per_token);

}  // namespace trtstack
