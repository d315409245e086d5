// The cosines and sines of a step's positions, computed once for all the layers that share them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>

#include "backends/cpu/host_memory.h"

namespace trtstack::cpu {

class RopeTable {
 public:
  RopeTable(std::span<const float> frequencies, float magnitude, int max_tokens, HostMemory& memory)
      : frequencies_(frequencies), magnitude_(magnitude) {
    table_.reserve(memory, 2 * frequencies.size() * max_tokens);
  }

  bool matches(std::span<const float> frequencies, float magnitude) const {
    return magnitude == magnitude_ && std::ranges::equal(frequencies, frequencies_);
  }

  void set_position(int token, int position) {
    const std::size_t n = frequencies_.size();
    float* row = table_.data() + 2 * n * token;
    for (std::size_t i = 0; i < n; ++i) {
      const float angle = static_cast<float>(position) * frequencies_[i];
      row[i] = std::cos(angle) * magnitude_;
      row[n + i] = std::sin(angle) * magnitude_;
    }
  }

  // Rotates one head of a token in place.
  void rotate(int token, float* head) const {
    const std::size_t n = frequencies_.size();
    const float* row = table_.data() + 2 * n * token;
    for (std::size_t i = 0; i < n; ++i) {
      const float first = head[i];
      const float second = head[n + i];
      head[i] = first * row[i] - second * row[n + i];
      head[n + i] = second * row[i] + first * row[n + i];
    }
  }

 private:
  std::span<const float> frequencies_;
  float magnitude_;
  Scratch<float> table_;  // [token, cosine or sine, frequency]
};

}  // namespace trtstack::cpu
