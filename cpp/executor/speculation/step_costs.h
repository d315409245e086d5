// How long a runner's step takes for a given number of tokens, from measurement.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "executor/clock.h"

namespace trtstack {

// For a size that it has not measured it guesses low, so that it gets tried and corrected. It
// forgets a size that has long gone unused, so that no slow outlier rules one out for good.
class StepCosts {
 public:
  void record(std::int32_t num_tokens, Seconds time) {
    total_ += time;
    std::erase_if(points_, [this](const Point& point) { return point.expiry < total_; });
    const std::int32_t bucket = bucket_of(num_tokens);
    auto point = std::ranges::lower_bound(points_, bucket, {}, &Point::bucket);
    if (point == points_.end() || point->bucket != bucket) {
      const Seconds hoped = points_.empty() ? time : std::min(time, estimate(num_tokens));
      point = points_.insert(point, {bucket, static_cast<double>(num_tokens), hoped, time});
    } else {
      // Noise only ever slows a step, so a slow one counts only if the one before was slow too.
      const Seconds sure = std::min(time, std::exchange(point->latest, time));
      if (!std::exchange(point->is_confirmed, true)) point->time = sure;
      const double weight = sure < point->time ? 0.5 : 0.2;
      point->num_tokens += weight * (num_tokens - point->num_tokens);
      point->time += weight * (std::min(sure, 1.5 * point->time) - point->time);
    }
    point->expiry = total_ + kLifetime * point->time;
  }

  // Zero until something has been recorded.
  // The least that the neighbouring sizes make plausible. Kernels work in tiles, so one token more
  // than a measured size may be nearly free, however costly the next measured size is.
  Seconds estimate(std::int32_t num_tokens) const {
    const auto size = static_cast<double>(num_tokens);
    const auto above = std::ranges::lower_bound(points_, size, {}, &Point::num_tokens);
    const Seconds from_above =
        above == points_.end() ? Seconds() : above->time * (size / above->num_tokens);
    if (above == points_.begin() || (above != points_.end() && above->num_tokens < size + 1)) {
      return from_above;
    }
    const Point& below = *std::prev(above);
    const Seconds from_below = below.time * std::pow(size / below.num_tokens, kHopefulGrowth);
    return size <= below.num_tokens + 1 ? from_below : std::max(from_below, from_above);
  }

 private:
  // A size is kept for this many times its own cost, which bounds what retrying it can waste.
  static constexpr double kLifetime = 300;
  // Past a measured size, time is taken to grow with this power of the size.
  static constexpr double kHopefulGrowth = 0.2;

  // Eight to each doubling, which gives every small size its own.
  static std::int32_t bucket_of(std::int32_t num_tokens) {
    return num_tokens <= 16 ? num_tokens
                            : 17 + static_cast<std::int32_t>(8 * std::log2(num_tokens / 17.0));
  }

  struct Point {
    std::int32_t bucket = 0;
    double num_tokens = 0;
    Seconds time{};
    Seconds latest{};
    Seconds expiry{};           // in terms of total_
    bool is_confirmed = false;  // by a second measurement
  };

  std::vector<Point> points_;  // ascending
  Seconds total_{};            // of all steps
};

}  // namespace trtstack
