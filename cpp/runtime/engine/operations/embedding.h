#pragma once

#include "runtime/engine/checks.h"

namespace trtstack {

// output = table[token - first_token] * scale + position_table[position]
// A token outside this rank's part of the table counts as a row of zeros. With `second_text_bias`,
// a token may have the bit kSecondText, and then gains that too.
struct EmbeddingOp {
  static constexpr std::string_view kName = "embedding";
  static constexpr std::int32_t kSecondText = 1U << 30U;  // of a pair, for a cross-encoder

  Weight table;
  std::int32_t first_token = 0;
  float scale = 1;
  std::optional<Weight> position_table;
  std::optional<Constant> second_text_bias;  // float32 [width]
  Value output;

  static void fields(auto& op, auto&& field) {
    field("table", op.table);
    field("first_token", op.first_token, kDefaulted);
    field("scale", op.scale, kDefaulted);
    field("position_table", op.position_table);
    field("second_text_bias", op.second_text_bias);
    field("output", op.output, kWritten);
  }

  void check(const PlanSizes& plan) const {
    check_table(table);
    require(plan.world_size > 1 || (first_token == 0 && table.rows >= plan.vocab_size),
            "the table is smaller than the vocabulary");
    require(first_token < plan.vocab_size, "the table starts past the vocabulary");
    check_shape("output", output, Rows::kTokens, table.columns);
    check_array("second_text_bias", second_text_bias, DataType::kFloat32, output.width);
    if (!position_table) return;
    check_table(*position_table);
    check_shape("output", output, Rows::kTokens, position_table->columns);
  }

  static void check_table(const Weight& rows) {
    require(!rows.zero_points && !rows.permutation && !rows.pre_quant_scale,
            "a table cannot have zero points, a permutation or a pre-quantization scale");
  }
};

}  // namespace trtstack
