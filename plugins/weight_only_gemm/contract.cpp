// The TensorRT plugin WeightOnlyGemm, whose weights have the cuda target's layouts.
#include "tensorrt/contract.h"

namespace trtstack::tensorrt {
namespace {

// "bits" is 4 or 8. With "e4m3" the 8 bits are floating-point. "group_size" is `k` for 8 bits.
constexpr TrtstackField kFields[] = {
    integer_field("bfloat16"),   integer_field("float32_output"), integer_field("n"),
    integer_field("k"),          integer_field("bits"),           integer_field("e4m3"),
    integer_field("group_size"), integer_field("zero_points"),
};

std::vector<TrtstackTensor> int4_weight(const Fields& fields, std::int64_t n, std::int64_t k) {
  const std::int32_t group = fields.integer("group_size");
  require((group == 32 || group == 64 || group == 128) && k % group == 0, "'group_size' is ", group,
          ", not 32, 64 or 128 and a divisor of ", k);
  require(!fields.flag("e4m3"), "E4M3 has 8 bits, not 4");
  const std::int64_t tiles = (k + 63) / 64;
  const std::int64_t scale_bytes = k / group * 16 * 2;  // of a fragment of 16 rows
  std::vector tensors{packed("weight", n / 16, tiles * 512), packed("scales", n / 16, scale_bytes)};
  if (fields.flag("zero_points")) tensors.push_back(packed("zero_points", n / 16, scale_bytes));
  return tensors;
}

std::vector<TrtstackTensor> byte_weight(const Fields& fields, std::int64_t n, std::int64_t k) {
  require(fields.integer("group_size") == k && !fields.flag("zero_points"),
          "an 8-bit weight has one scale for each output, and no zero points");
  fields.flag("e4m3");
  return {packed("weight", n, k), vector("scales", TRTSTACK_FLOAT32, n)};
}

Tensors describe(const Fields& fields) {
  const std::int32_t n = fields.multiple_of("n", 16);
  const std::int32_t k = fields.multiple_of("k", 32);
  const std::int32_t bits = fields.integer("bits");
  require(bits == 4 || bits == 8, "'bits' is ", bits, ", not 4 or 8");
  const std::int32_t half = fields.half_type();
  const std::int32_t output_type = fields.flag("float32_output") ? TRTSTACK_FLOAT32 : half;
  Tensors tensors{.inputs = bits == 4 ? int4_weight(fields, n, k) : byte_weight(fields, n, k),
                  .outputs = {rows_like(0, "output", output_type, n)}};
  tensors.inputs.insert(tensors.inputs.begin(), matrix("input", half, kAnyRows, k));
  return tensors;
}

}  // namespace

const Contract kWeightOnlyGemmContract{"WeightOnlyGemm", kFields, describe};

}  // namespace trtstack::tensorrt
