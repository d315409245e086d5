#include "kv_cache/tiers/fetch_plan.h"

#include <algorithm>
#include <cstddef>

namespace trtstack {

void RecentRate::add(double units, Seconds time) {
  constexpr std::size_t kMostKept = 9;
  constexpr std::chrono::seconds kLifetime{30};
  if (TierClock::now() > expiry_) latest_.clear();
  if (latest_.size() == kMostKept) latest_.pop_front();
  latest_.push_back(time.count() / units);
  expiry_ = TierClock::now() + kLifetime;
}

double RecentRate::seconds_per_unit() const {
  if (latest_.size() < 3 || TierClock::now() > expiry_) return 0;
  std::vector<double> sorted(latest_.begin(), latest_.end());
  std::ranges::sort(sorted);
  return sorted[(sorted.size() - 1) / 2];
}

std::int32_t choose_depth(const KvCache& cache, std::int32_t first_block, const FetchCosts& costs,
                          std::optional<double> seconds_per_token) {
  struct Group {
    std::vector<double> total = {0};  // [i]: of the first i blocks, gaps left out
    std::int32_t after_last_gap = 0;
  };
  std::vector<Group> groups(cache.num_groups());
  const std::int32_t block_size = cache.tokens_per_block();

  std::int32_t chosen = 0;
  double best_gain = 0;
  for (std::int32_t count = 1; count <= std::ssize(costs); ++count) {
    bool usable = true;
    double cost = 0;
    for (std::size_t g = 0; g < groups.size(); ++g) {
      auto& [total, after_last_gap] = groups[g];
      const double seconds = costs[count - 1][g];
      if (seconds == kUnobtainable) after_last_gap = count;
      total.push_back(total.back() + (seconds == kUnobtainable ? 0 : seconds));
      const std::int32_t start = std::max(
          0, cache.first_visible_block(g, (first_block + count) * block_size) - first_block);
      usable &= after_last_gap <= start;
      cost += total[count] - total[start];
    }
    if (!usable) continue;
    const double gain = seconds_per_token ? *seconds_per_token * count * block_size - cost : 0;
    best_gain = std::max(best_gain, gain);
    if (gain >= best_gain - kTieSeconds) chosen = count;
  }
  return first_block + chosen;
}

}  // namespace trtstack
