#include "backends/cpu/packed_matrix.h"

#include <stdexcept>
#include <string>

#include "backends/cpu/number_formats.h"
#include "support/message.h"

namespace trtstack::cpu {
namespace {

[[noreturn]] void refuse(const Weight& weight, const std::string& reason) {
  throw std::runtime_error("the cpu back end cannot read weight '" + weight.name + "': " + reason);
}

void check_format(const Weight& weight, bool is_integer) {
  if (weight.element == DataType::kInt32 || weight.element == DataType::kUint8) {
    refuse(weight, message("its elements are ", name_of(weight.element)));
  }
  const std::string layout(is_integer ? kIntegerLayout : kFloatLayout);
  if (weight.layout != layout) {
    refuse(weight,
           "its layout is '" + weight.layout + "', not '" + layout + "'; rebuild the engine");
  }
  if (weight.zero_points && (!is_integer || (weight.group_size != weight.columns &&
                                             weight.group_size % kBlockColumns != 0))) {
    refuse(weight, "zero_points need integers, in groups of whole blocks");
  }
  if (weight.activations !=
      (is_integer ? ActivationFormat::kInt8Blocks : ActivationFormat::kUnquantized)) {
    refuse(weight, is_integer ? "its activations must be int8_blocks"
                              : "its activations must be unquantized");
  }
}

void check_size(const Weight& weight, const char* part, std::size_t size, std::size_t expected) {
  if (size == expected) return;
  refuse(weight, message(size, " bytes of ", part, ", where its layout has ", expected));
}

template <int Bits>
void add_integer_row(const void* panel, int row, int columns, float row_scale, float* output) {
  const auto* blocks = static_cast<const WeightBlock<Bits>*>(panel);
  for (int c = 0; c < columns; ++c) {
    const WeightBlock<Bits>& block = blocks[c / kBlockColumns];
    const auto scale = static_cast<float>(std::bit_cast<Float16>(block.scales[row]));
    output[c] += static_cast<float>(weight_at(block, row, c % kBlockColumns)) * scale * row_scale;
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const Weight& weight, const MemoryMap& memory)
    : element(weight.element),
      rows(weight.rows),
      columns(weight.columns),
      data(memory.address<std::byte>(weight.data)),
      row_scales(memory.address<float>(weight.scales)),
      num_groups(weight.columns / weight.group_size),
      group_offsets(memory.address<float>(weight.zero_points)) {
  check_format(weight, is_integer());
  if (is_integer()) {
    panel_bytes = num_blocks() *
                  (element == DataType::kInt4 ? sizeof(WeightBlock<4>) : sizeof(WeightBlock<8>));
  } else {
    panel_bytes = bytes_of(element, kPanelRows) * columns;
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
  if (element == DataType::kInt4) return add_integer_row<4>(source, lane, columns, scale, output);
  if (element == DataType::kInt8) return add_integer_row<8>(source, lane, columns, scale, output);
  visit_float_type(element, [&]<class Element>(Element) {
    const Element* values = static_cast<const Element*>(source) + lane;
    for (int c = 0; c < columns; ++c)
      output[c] += static_cast<float>(values[c * kPanelRows]) * scale;
  });
}

}  // namespace trtstack::cpu
