// The TensorRT plugin Int8Embedding. It shares its table with a tied head's WeightOnlyGemm.
#include "tensorrt/contract.h"

namespace trtstack::tensorrt {
namespace {

constexpr TrtstackField kFields[] = {integer_field("bfloat16"), integer_field("rows"),
                                     integer_field("width")};

Tensors describe(const Fields& fields) {
  const std::int32_t rows = fields.multiple_of("rows", 1);
  const std::int32_t width = fields.multiple_of("width", 8);
  return {.inputs = {vector("tokens", TRTSTACK_INT32, kAnyRows), packed("table", rows, width),
                     vector("scales", TRTSTACK_FLOAT32, rows)},
          .outputs = {rows_like(0, "output", fields.half_type(), width)}};
}

}  // namespace

const Contract kEmbeddingContract{"Int8Embedding", kFields, describe};

}  // namespace trtstack::tensorrt
