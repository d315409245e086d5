// The TensorRT plugin AllReduce: the float32 sum of every rank's input, in rank order.
#include "tensorrt/contract.h"

namespace trtstack::tensorrt {
namespace {

constexpr TrtstackField kFields[] = {integer_field("bfloat16"), integer_field("width")};

Tensors describe(const Fields& fields) {
  const std::int32_t width = fields.multiple_of("width", 8);
  return {.inputs = {matrix("input", fields.half_type(), kAnyRows, width)},
          .outputs = {rows_like(0, "output", fields.half_type(), width)}};
}

}  // namespace

const Contract kAllReduceContract{"AllReduce", kFields, describe};

}  // namespace trtstack::tensorrt
