#include <algorithm>
#include <array>
#include <optional>

#include "backends/cpu/context.h"
#include "backends/cpu/packed_matrix.h"

namespace trtstack::cpu {
namespace {

// Through a copy, since a row need not end on a whole panel.
void adapt_embedding(const AdaptedRows& adapted, int row, std::span<float> embedding) {
  constexpr int kPiece = kStreamedPanels * kPanelRows;
  const auto width = static_cast<int>(embedding.size());
  for (int first = 0; first < width; first += kPiece) {
    const int count = std::min(kPiece, width - first);
    std::array<float, kPiece> y{};
    std::copy_n(&embedding[first], count, y.begin());
    adapted.expand({row, 1, first, round_up(count, kPanelRows), y.data(), kPiece});
    std::copy_n(y.begin(), count, &embedding[first]);
  }
}

}  // namespace

template <>
Kernel bind_operation(const EmbeddingOp& op, Context& context) {
  const PackedMatrix table(op.table, *context.memory);
  std::optional<PackedMatrix> position_table;
  if (op.position_table) position_table.emplace(*op.position_table, *context.memory);
  return [table, position_table, first_token = op.first_token, scale = op.scale, output = op.output,
          second_bias = context.memory->address<float>(op.second_text_bias),
          operation = context.index, &context] {
    const HostStep& step = context.step;
    const bool is_adapted = context.find_adapted_rows(operation, output);
    if (is_adapted) context.adapted.look_up(step.tokens.data(), first_token, table.rows, scale);
    context.for_rows(step.num_rows(output), output.width, [&](int row) {
      float* embedding = context.row_of(output, row);
      std::fill_n(embedding, output.width, 0.0F);
      const bool is_second = second_bias != nullptr && step.tokens[row] >= EmbeddingOp::kSecondText;
      const int mark = is_second ? EmbeddingOp::kSecondText : 0;
      const int index = step.tokens[row] - mark - first_token;
      if (index >= 0 && index < table.rows) table.add_row(index, embedding);
      for (int i = 0; i < output.width; ++i) embedding[i] *= scale;
      if (is_adapted) adapt_embedding(context.adapted, row, {embedding, embedding + output.width});
      if (position_table) position_table->add_row(step.positions[row], embedding);
      for (int i = 0; mark != 0 && i < output.width; ++i) embedding[i] += second_bias[i];
    });
  };
}

}  // namespace trtstack::cpu
