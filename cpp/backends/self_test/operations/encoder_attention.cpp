#include <cmath>

#include "backends/self_test/operations.h"

namespace trtstack::self_test {

template <>
void add_cases<EncoderAttentionOp>(Catalog& catalog) {
  for (const std::int32_t size : {32, 64, 72, 128}) {
    catalog.add(EncoderAttentionOp{
        .num_heads = 2, .qkv = catalog.rows(6 * size), .output = catalog.rows(2 * size)});
  }
}

template <>
std::string describe(const EncoderAttentionOp& op, const Case& /*test*/) {
  return message("encoder attention: ", op.num_heads, " heads of ", op.head_size());
}

template <>
void fill(EncoderAttentionOp& op, Planner& /*planner*/) {
  op.scale = 1.5F / std::sqrt(static_cast<float>(op.head_size()));
}

}  // namespace trtstack::self_test
