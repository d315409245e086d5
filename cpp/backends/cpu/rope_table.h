// The cosines and sines of a step's positions, computed once for all the layers that share them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

#include "backends/cpu/host_memory.h"
#include "runtime/ranks/device.h"

namespace trtstack::cpu {

class RopeTable {
 public:
  struct Rotation {
    std::span<const float> frequencies;
    std::span<const float> long_frequencies;  // the same, but for LongRoPE
    float magnitude = 1;
    std::vector<std::int32_t> axes;

    static Rotation of(const Rope& rope, const MemoryMap& memory) {
      const auto floats = [&](const Constant& constant) {
        return std::span(memory.address<float>(constant), rope.num_pairs());
      };
      const Constant& usual = rope.inverse_frequencies;
      return {floats(usual), floats(rope.long_inverse_frequencies.value_or(usual)), rope.magnitude,
              rope.axes};
    }
  };

  RopeTable(const Rotation& rotation, int max_tokens, HostMemory& memory) : rotation_(rotation) {
    table_.reserve(memory, 2 * rotation.frequencies.size() * max_tokens);
  }

  bool matches(const Rotation& other) const {
    return other.magnitude == rotation_.magnitude && other.axes == rotation_.axes &&
           std::ranges::equal(other.frequencies, rotation_.frequencies) &&
           std::ranges::equal(other.long_frequencies, rotation_.long_frequencies);
  }

  void set_position(int token, const RopePosition& position, bool is_long) {
    const auto frequencies = is_long ? rotation_.long_frequencies : rotation_.frequencies;
    const std::size_t n = frequencies.size();
    float* row = table_.data() + 2 * n * token;
    for (std::size_t i = 0; i < n; ++i) {
      const int axis = rotation_.axes.empty() ? 0 : rotation_.axes[i];
      const float angle = static_cast<float>(position[axis]) * frequencies[i];
      row[i] = std::cos(angle) * rotation_.magnitude;
      row[n + i] = std::sin(angle) * rotation_.magnitude;
    }
  }

  // Rotates one head of a token in place.
  template <bool kInterleaved = false>
  void rotate(int token, float* head) const {
    const std::size_t n = rotation_.frequencies.size();
    const float* row = table_.data() + 2 * n * token;
    for (std::size_t i = 0; i < n; ++i) {
      const std::size_t low = kInterleaved ? 2 * i : i;
      const std::size_t high = low + (kInterleaved ? 1 : n);
      const float first = head[low];
      const float second = head[high];
      head[low] = first * row[i] - second * row[n + i];
      head[high] = second * row[i] + first * row[n + i];
    }
  }

 private:
  Rotation rotation_;
  Scratch<float> table_;  // [token, cosine or sine, frequency]
};

}  // namespace trtstack::cpu
