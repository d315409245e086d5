// runtime/sampling_spec.h step by step, with a full sort and in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "runtime/sampling_spec.h"

namespace trtstack::cuda::test {

inline std::vector<int> best_first(const std::vector<float>& logits) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

inline double log_sum_exp(const std::vector<float>& logits) {
  const double best = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - best);
  return best + std::log(sum);
}

// Steps 3 to 5, for logits that have been adjusted.
class ReferenceSampler {
 public:
  ReferenceSampler(const std::vector<float>& logits, const SampleSpec& spec)
      : order_(best_first(logits)) {
    for (const int token : order_) {
      const double gap = double{logits[token]} - logits[order_[0]];
      scaled_.push_back(gap == 0 ? 0 : gap / spec.temperature);
    }
    if (spec.temperature == 0) scaled_.resize(1);
    if (spec.top_k > 0 && spec.top_k < kept()) drop_below(scaled_[spec.top_k - 1]);
    if (spec.top_p < 1) drop_below(last_within(spec.top_p));
    drop_below(std::log(double{spec.min_p}));
  }

  [[nodiscard]] int kept() const { return static_cast<int>(scaled_.size()); }
  [[nodiscard]] int token_at(int place) const { return order_[place]; }

  [[nodiscard]] int draw(std::uint64_t key) const {
    std::vector<double> scores = scaled_;
    for (int i = 0; i < kept(); ++i) scores[i] += gumbel_noise(key, order_[i]);
    return order_[std::ranges::max_element(scores) - scores.begin()];
  }

 private:
  void drop_below(double floor) {
    std::erase_if(scaled_, [floor](double scaled) { return scaled < floor; });
  }

  [[nodiscard]] double last_within(double share) const {
    std::vector<double> running(scaled_.size());
    std::transform_inclusive_scan(scaled_.begin(), scaled_.end(), running.begin(), std::plus{},
                                  [](double scaled) { return std::exp(scaled); });
    return scaled_[std::ranges::lower_bound(running, share * running.back()) - running.begin()];
  }

  std::vector<int> order_;
  std::vector<double> scaled_;  // of the kept tokens, which come first in order_
};

}  // namespace trtstack::cuda::test
