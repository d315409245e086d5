// A weight in one of the layouts that trtstack_builder/targets/cpu/packing.py writes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backends/cpu/kernels/kernel_set.h"
#include "runtime/ranks/device.h"
#include "support/arithmetic.h"

namespace trtstack::cpu {

inline constexpr std::string_view kFloatLayout = "cpu_float_panels_v1";
inline constexpr std::string_view kIntegerLayout = "cpu_integer_panels_v1";

template <int Bits>
std::int16_t weight_at(const WeightBlock<Bits>& block, int row, int column) {
  constexpr int kStepsPerLine = 8 / Bits;
  const int step = column / kLaneColumns;
  const int byte = block.codes[step / kStepsPerLine][row][column % kLaneColumns];
  const int code = Bits == 8 ? byte : step % 2 == 0 ? byte % 16 : byte / 16;
  return static_cast<std::int16_t>(code - WeightBlock<Bits>::kOffset);
}

struct PackedMatrix {
  // Throws std::runtime_error unless the kernels can read all of `weight`.
  PackedMatrix(const Weight& weight, const MemoryMap& memory);

  bool is_integer() const { return element == DataType::kInt4 || element == DataType::kInt8; }
  int num_panels() const { return ceil_div(rows, kPanelRows); }
  int num_blocks() const { return ceil_div(columns, kBlockColumns); }
  const void* panel(int index) const { return data + index * panel_bytes; }

  // output[c] += the matrix's value at [row, c], for a matrix with no zero points
  void add_row(int row, float* output) const;

  DataType element;
  int rows;
  int columns;
  const std::byte* data;
  const float* row_scales;  // [rows], or null
  int num_groups;
  // Null, or [panel, group, row of the panel]: -zero point * the blocks' scale. A row's product
  // gains each of these times the sum of the group's inputs.
  const float* group_offsets;
  std::size_t panel_bytes = 0;
};

}  // namespace trtstack::cpu
