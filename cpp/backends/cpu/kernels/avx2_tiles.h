// What the two AVX2 matrix products share. Only their files may include this.
#pragma once

#include <cstdint>

namespace trtstack::cpu::avx2 {

// A tile is this many rows times a panel: 12 of the 16 registers then hold sums.
inline constexpr int kMaxTileRows = 6;

// Rows are shared evenly, so that no count leaves a last tile with one slow row.
struct RowTiles {
  int count;
  int short_rows;
  int num_long;

  int first_row(int tile) const { return tile * short_rows + (tile < num_long ? tile : num_long); }
  int rows(int tile) const { return short_rows + (tile < num_long ? 1 : 0); }
};

inline RowTiles split_rows(int num_rows) {
  const int count = (num_rows + kMaxTileRows - 1) / kMaxTileRows;
  return {count, num_rows / count, num_rows % count};
}

// The address is an integer because it may lie past the end of a matrix.
inline void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace trtstack::cpu::avx2
