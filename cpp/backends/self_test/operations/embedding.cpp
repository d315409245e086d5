#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<EmbeddingOp>(Catalog& catalog) {
  catalog.add(EmbeddingOp{.table = shaped({.element = catalog.type}, 64, 768),
                          .position_table = shaped({.element = catalog.type}, 64, 768),
                          .output = catalog.rows(768)});
  catalog.add(EmbeddingOp{.table = shaped({.element = catalog.type}, 64, 384),
                          .second_text_bias = kPresent,
                          .output = catalog.rows(384)});
  catalog.add(EmbeddingOp{.table = shaped({.element = DataType::kInt8}, 64, 4096),
                          .output = catalog.rows(4096)});
  catalog.add(EmbeddingOp{.table = shaped({.element = DataType::kFloat8E4M3}, 64, 768),
                          .output = catalog.rows(768)});
}

template <>
std::string describe(const EmbeddingOp& op, const Case& /*test*/) {
  return message("embedding: width ", op.output.width, ", ", format_of(op.table),
                 note(op.position_table.has_value(), "positions"),
                 note(op.second_text_bias.has_value(), "pairs"));
}

template <>
void fill(EmbeddingOp& op, Planner& planner) {
  op.first_token = planner.test.vocab_size / 4;
  op.table.rows = planner.test.vocab_size / 2;
  op.scale = 1.5F;
  planner.fill(op.table, op.table.rows);
  if (op.second_text_bias) op.second_text_bias = planner.floats(op.output.width, -1, 1);
  if (op.position_table) {
    op.position_table->rows = kEmbeddedPositions;
    planner.fill(*op.position_table, kEmbeddedPositions);
  }
}

}  // namespace trtstack::self_test
