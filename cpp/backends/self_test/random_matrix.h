// A weight of random codes, packed for a GPU or written out in float32 for the CPU.
#pragma once

#include <cmath>
#include <string_view>

#include "backends/cpu/packed_matrix.h"
#include "backends/self_test/random_data.h"
#include "runtime/engine/cuda_layouts.h"
#include "support/arithmetic.h"

namespace trtstack::self_test {

struct PackedArrays {
  std::string_view layout;
  Bytes data;
  Bytes scales;  // these two may be empty
  Bytes zero_points;
};

class RandomMatrix {
 public:
  // It has the columns and the format of `weight`. An input of unit variance gives such an output.
  RandomMatrix(const Weight& weight, int rows, DataType type, Random& random)
      : element_(weight.element),
        type_(type),
        rows_(rows),
        columns_(weight.columns),
        groups_(element_ == DataType::kInt4 ? weight.columns / weight.group_size : 1) {
    const std::size_t size = rows_ * columns_;
    const float largest = std::sqrt(3.0F / static_cast<float>(columns_));
    const auto scales_for = [&](float largest_code) {
      return random.uniform(rows_ * groups_, 0.5F * largest / largest_code,
                            1.5F * largest / largest_code);
    };
    if (element_ == DataType::kInt4) {
      codes_ = whole_numbers(random, size, -8, 7);
      scales_ = rounded(type, scales_for(8));
      if (weight.zero_points) zero_points_ = whole_numbers(random, scales_.size(), -3, 3);
    } else if (element_ == DataType::kInt8) {
      codes_ = whole_numbers(random, size, -128, 127);
      scales_ = scales_for(128);
    } else if (element_ == DataType::kFloat8E4M3) {
      codes_ = rounded(element_, random.uniform(size, -448, 448));
      scales_ = scales_for(448);
    } else {
      codes_ = rounded(type, random.uniform(size, -largest, largest));
    }
  }

  PackedArrays for_gpu() const {
    if (element_ == DataType::kInt4) return int4_fragments();
    if (scales_.empty()) return {kLayoutRows16Bit, encode(type_, codes_)};
    return {kLayoutRows8Bit,
            element_ == DataType::kInt8
                ? bytes_in(std::vector<std::int8_t>(codes_.begin(), codes_.end()))
                : encode(element_, codes_),
            bytes_in(scales_)};
  }

  PackedArrays for_cpu() const {
    constexpr std::size_t kPanel = cpu::kPanelRows;
    std::vector<float> panels(round_up(rows_, kPanel) * columns_);
    for (std::size_t n = 0; n < rows_; ++n) {
      for (std::size_t k = 0; k < columns_; ++k) {
        const std::size_t group = n * groups_ + k * groups_ / columns_;
        const float code =
            codes_[n * columns_ + k] - (zero_points_.empty() ? 0 : zero_points_[group]);
        panels[(n / kPanel * columns_ + k) * kPanel + n % kPanel] =
            scales_.empty() ? code : code * scales_[group];
      }
    }
    return {cpu::kFloatLayout, bytes_in(panels)};
  }

 private:
  static std::vector<float> whole_numbers(Random& random, std::size_t count, int lowest,
                                          int highest) {
    std::vector<float> values(count);
    for (float& value : values)
      value = static_cast<float>(lowest + random.below(highest - lowest + 1));
    return values;
  }

  // docs/internals/layouts.md has these formulas.
  PackedArrays int4_fragments() const {
    const std::size_t tiles = ceil_div(columns_, 64);
    std::vector<std::uint32_t> words(rows_ / 16 * tiles * 32 * 4, 0x88888888U);
    for (std::size_t n = 0; n < rows_; ++n) {
      for (std::size_t k = 0; k < columns_; ++k) {
        const std::size_t lane = n % 8 * 4 + k % 8 / 2;
        const std::size_t nibble = n % 16 / 8 + k % 16 / 8 * 2 + k % 2 * 4;
        const auto code = static_cast<std::uint32_t>(codes_[n * columns_ + k] + 8);
        words[((n / 16 * tiles + k / 64) * 32 + lane) * 4 + k % 64 / 16] ^= (code ^ 8U)
                                                                            << 4 * nibble;
      }
    }
    return {kLayoutFragmentsInt4, bytes_in(words), in_row_pairs(scales_),
            in_row_pairs(zero_points_)};
  }

  Bytes in_row_pairs(const std::vector<float>& by_group) const {
    std::vector<float> paired(by_group.size());
    for (std::size_t i = 0; i < by_group.size(); ++i) {
      const std::size_t n = i / groups_;
      paired[((n / 16 * groups_ + i % groups_) * 8 + n % 8) * 2 + n % 16 / 8] = by_group[i];
    }
    return encode(type_, paired);
  }

  DataType element_;
  DataType type_;
  std::size_t rows_;
  std::size_t columns_;
  std::size_t groups_;
  std::vector<float> codes_;        // [rows, columns]
  std::vector<float> scales_;       // [rows, groups], or empty
  std::vector<float> zero_points_;  // likewise
};

}  // namespace trtstack::self_test
