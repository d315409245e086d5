// A row's experts and their weights, in float64 and by sorting.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace trtstack::testing {

struct RoutingRule {
  int top_k;
  bool normalize;
  std::span<const float> selection_bias;  // empty for a softmax
  int num_groups = 1;
  int top_groups = 1;

  [[nodiscard]] std::vector<std::pair<int, double>> choose(std::span<const float> logits) const {
    const bool is_softmax = selection_bias.empty();
    std::vector<double> scores;
    std::vector<double> keys;
    for (const double logit : logits) {
      scores.push_back(is_softmax ? std::exp(logit) : 1 / (1 + std::exp(-logit)));
      keys.push_back(scores.back() + (is_softmax ? 0 : selection_bias[keys.size()]));
    }
    if (top_groups < num_groups) drop_groups(keys);
    std::vector<int> ids = descending(keys);
    ids.resize(top_k);
    double total = is_softmax ? std::reduce(scores.begin(), scores.end()) : 1;
    if (normalize) {
      total = 0;
      for (const int id : ids) total += scores[id];
    }
    std::vector<std::pair<int, double>> chosen;
    for (const int id : ids) chosen.emplace_back(id, scores[id] / total);
    return chosen;
  }

 private:
  static std::vector<int> descending(std::span<const double> keys) {
    std::vector<int> ids(keys.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::stable_sort(ids, {}, [&](int id) { return -keys[id]; });
    return ids;
  }

  void drop_groups(std::span<double> keys) const {
    const std::size_t size = keys.size() / num_groups;
    std::vector<double> sums;
    for (int group = 0; group < num_groups; ++group) {
      const std::span<double> own = keys.subspan(group * size, size);
      const std::vector<int> ids = descending(own);
      sums.push_back(own[ids[0]] + own[ids[1]]);
    }
    const std::vector<int> groups = descending(sums);
    for (const int group : std::span(groups).subspan(top_groups)) {
      std::ranges::fill(keys.subspan(group * size, size), -INFINITY);
    }
  }
};

}  // namespace trtstack::testing
