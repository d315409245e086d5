#include "backends/cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "backends/cpu/kernels/encoder_kernels.h"
#include "support/message.h"

namespace trtstack::cpu {
namespace {

[[noreturn]] void refuse(const Weight& weight, const std::string& reason) {
  throw std::runtime_error("the cpu back end cannot read weight '" + weight.name + "': " + reason);
}

void check_format(const Weight& weight, const PackedMatrix& matrix) {
  const bool is_integer = matrix.is_integer();
  if (weight.element == DataType::kInt32 || weight.element == DataType::kUint8) {
    refuse(weight, message("its elements are ", name_of(weight.element)));
  }
  if (matrix.has_float_groups() &&
      (weight.element != DataType::kFloat8E4M3 || weight.group_size % kBlockColumns != 0)) {
    refuse(weight, "only float8_e4m3 comes in groups, which are whole blocks");
  }
  if (weight.scales && weight.row_scales) refuse(weight, "it has both scales and row_scales");
  const std::string layout(is_integer                  ? kIntegerLayout
                           : matrix.has_float_groups() ? kGroupedFloatLayout
                                                       : kFloatLayout);
  if (weight.layout != layout && !matrix.is_paired) {
    refuse(weight,
           "its layout is '" + weight.layout + "', not '" + layout + "'; rebuild the engine");
  }
  const bool is_even = weight.element == DataType::kInt4 || weight.element == DataType::kInt8;
  if (weight.zero_points && (!is_even || (weight.group_size != weight.columns &&
                                          weight.group_size % kBlockColumns != 0))) {
    refuse(weight, "zero_points need integers, in groups of whole blocks");
  }
  if (weight.activations == ActivationFormat::kInt8Mixed) {
    if (weight.element != DataType::kInt8 || !weight.scales || weight.zero_points ||
        weight.permutation || weight.pre_quant_scale || weight.columns % kMixedColumns != 0 ||
        weight.columns > kMaxMixedColumns) {
      refuse(weight, message("int8_mixed needs plain int8 with a scale for each row, in runs of ",
                             kMixedColumns, " columns"));
    }
  } else if (weight.activations !=
             (is_integer ? ActivationFormat::kInt8Blocks : ActivationFormat::kUnquantized)) {
    refuse(weight, is_integer ? "its activations must be int8_blocks"
                              : "its activations must be unquantized");
  }
}

void check_size(const Weight& weight, const char* part, std::size_t size, std::size_t expected) {
  if (size == expected) return;
  refuse(weight, message(size, " bytes of ", part, ", where its layout has ", expected));
}

std::array<std::uint8_t, 16> levels_of(const Weight& weight) {
  constexpr std::array kTwiceE2m1{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  std::array<std::uint8_t, 16> levels{};
  for (std::size_t code = 0; code < levels.size(); ++code) {
    const int integer = weight.table.empty() ? kTwiceE2m1[code] : weight.table[code];
    levels[code] = static_cast<std::uint8_t>(integer + level_offset(weight.element));
  }
  return levels;
}

}  // namespace

PackedMatrix::PackedMatrix(const Weight& weight, const MemoryMap& memory)
    : element(weight.element),
      is_paired(weight.layout == kPairedLayout && element == DataType::kBFloat16 &&
                weight.columns % kBlockColumns == 0),
      rows(weight.rows),
      columns(weight.columns),
      data(memory.address<std::byte>(weight.data)),
      row_scales(memory.address<float>(weight.scales ? weight.scales : weight.row_scales)),
      num_groups(weight.columns / weight.group_size),
      group_offsets(memory.address<float>(weight.zero_points)) {
  check_format(weight, *this);
  if (is_integer()) {
    levels = levels_of(weight);
    panel_bytes = num_blocks() * visit_block_type(element, []<DataType Element> {
                    return sizeof(WeightBlock<Element>);
                  });
  } else {
    panel_bytes = bytes_of(element, kPanelRows) * columns;
    if (has_float_groups()) panel_bytes += num_groups * kGroupScaleBytes;
  }
  check_size(weight, "data", weight.data.size, panel_bytes * num_panels());
  if (weight.scales) check_size(weight, "scales", weight.scales->size, sizeof(float) * rows);
  if (weight.zero_points) {
    check_size(weight, "zero_points", weight.zero_points->size,
               sizeof(float) * num_panels() * num_groups * kPanelRows);
  }
}

void PackedMatrix::add_row(int row, float* output) const {
  const void* source = panel(row / kPanelRows);
  const int lane = row % kPanelRows;
  const float scale = row_scales != nullptr ? row_scales[row] : 1;
  if (is_integer()) {
    return visit_block_type(element, [&]<DataType Element> {
      const auto* block = static_cast<const WeightBlock<Element>*>(source);
      constexpr int kPartColumns = kBlockColumns / WeightBlock<Element>::kParts;
      for (int first = 0; first < columns; first += kPartColumns) {
        const auto& own = block[first / kBlockColumns];
        const float part_scale = scale_at(own, lane, first % kBlockColumns);
        for (int c = first; c < std::min(columns, first + kPartColumns); ++c) {
          const float integer = integer_at(own, levels.data(), lane, c % kBlockColumns);
          output[c] += integer * part_scale * scale;
        }
      }
    });
  }
  if (has_float_groups()) {
    const int group_size = columns / num_groups;
    for (int c = 0; c < columns; ++c) {
      const auto* group =
          static_cast<const std::byte*>(source) + c / group_size * (panel_bytes / num_groups);
      float group_scale = 0;
      std::memcpy(&group_scale, group + sizeof(float) * lane, sizeof(float));
      const std::byte code = group[kGroupScaleBytes + c % group_size * kPanelRows + lane];
      output[c] += static_cast<float>(std::bit_cast<Float8>(code)) * group_scale * scale;
    }
    return;
  }
  visit_float_type(element, [&]<class Element>(Element) {
    const int width = is_paired ? 2 : 1;
    const Element* values = static_cast<const Element*>(source) + lane * width;
    for (int c = 0; c < columns; c += width, values += kPanelRows * width) {
      for (int i = 0; i < width; ++i) output[c + i] += static_cast<float>(values[i]) * scale;
    }
  });
}

}  // namespace trtstack::cpu
