// A weight of random codes, packed for a GPU or written out in float32 for the CPU.
#pragma once

#include <string_view>

#include "backends/self_test/random_data.h"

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
  RandomMatrix(const Weight& weight, int rows, DataType type, Random& random);

  PackedArrays for_gpu() const;
  PackedArrays for_cpu() const;

 private:
  PackedArrays int4_fragments() const;
  Bytes in_row_pairs(const std::vector<float>& by_group) const;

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
