// How long a runner's step takes for a given number of tokens, from measurement.
#pragma once

#include <cstdint>
#include <vector>

#include "executor/clock.h"

namespace trtstack {

// For a size that it has not measured it guesses low, so that it gets tried and corrected. It
// forgets a size that has long gone unused, so that no slow outlier rules one out for good.
class StepCosts {
 public:
  void record(std::int32_t num_tokens, Seconds time);
  // Zero until something has been recorded.
  Seconds estimate(std::int32_t num_tokens) const;

 private:
  struct Point {
    std::int32_t bucket = 0;
    double num_tokens = 0;
    Seconds time{};
    Seconds expiry{};  // in terms of total_
  };

  std::vector<Point> points_;  // ascending
  Seconds total_{};            // of all steps
};

}  // namespace trtstack
