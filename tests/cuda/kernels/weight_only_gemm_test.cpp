#include "weight_only_gemm/weight_only_gemm.h"

#include <stdexcept>

#include "cuda/kernels/gemm_check.h"
#include "cuda/kernels/random_weights.h"

namespace trtstack::cuda::test {
namespace {

GemmCase with_weight(GemmCase gemm, const RandomWeight& weight) {
  gemm.weight = weight.values;
  gemm.multiply = [format = *weight.format, group_size = weight.group_size,
                   data = to_device(weight.data), scales = to_device(weight.scales),
                   zeros = weight.zero_points.empty() ? nullptr : to_device(weight.zero_points)](
                      const GemmProblem& problem, int /*first_row*/) {
    weight_only_gemm(
        problem,
        {format, data->data(), scales->data(), zeros ? zeros->data() : nullptr, group_size},
        nullptr);
  };
  return gemm;
}

template <typename T>
GemmCase int4_case(int n, int k, int group_size, bool has_zero_points) {
  return with_weight(
      {.type = kTypeOf<T>, .n = n, .k = k, .has_bias = has_zero_points, .error = kRounding<T>},
      random_int4<T>(n, k, group_size, has_zero_points, 3));
}

template <typename T>
GemmCase byte_case(WeightFormat format, int n, int k) {
  return with_weight({.type = kTypeOf<T>, .n = n, .k = k, .has_bias = true, .error = 1e-5},
                     random_8bit(format, n, k, 3));
}

TEST_CASE_TEMPLATE("int4 is right for each group size", T, __half, __nv_bfloat16) {
  for_each_card({86, 90}, [] {
    GemmCheck<T, T>(int4_case<T>(48, 352, 32, true), 19).run({1, 9});
    GemmCheck<T, T>(int4_case<T>(16, 576, 64, false), 19).run({1, 9});
    GemmCheck<T, T>(int4_case<T>(80, 1152, 128, true), 19).run({1, 9});
    GemmCheck<T, T>(int4_case<T>(16, 32, 32, false), 2).run({1});
  });
}

TEST_CASE_TEMPLATE("int8 and E4M3 are right, also in float32", T, __half, __nv_bfloat16) {
  for_each_card({86, 90}, [] {
    for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kE4m3}) {
      GemmCheck<T, T>(byte_case<T>(format, 48, 352), 19).run({1, 9});
      GemmCheck<T, float>(byte_case<T>(format, 64, 1056), 19).run({1});
    }
  });
}

TEST_CASE("large tiles repeat the bits of small ones") {
  for_each_card({86, 90}, [] {
    GemmCheck<__half, float>(int4_case<__half>(1040, 288, 32, true), 1000).run({1, 40, 80, 200});
    GemmCheck<__half, float>(byte_case<__half>(WeightFormat::kInt8, 1040, 288), 200).run({1, 40});
  });
}

TEST_CASE("a weight too wide to be cut is right in every tile") {
  for_each_card({86, 90}, [] {
    GemmCheck<__half, __half>(int4_case<__half>(17040, 32, 32, true), 65).run({1, 17, 33});
  });
}

TEST_CASE("weight-only rows may lie past 2^31 elements") {
  for_each_card({86, 90}, [] {
    for (const int rows : {3, 700}) {
      GemmCheck<__half, __half>(int4_case<__half>(16, 64, 64, false), rows).run_with_far_rows();
    }
  });
}

TEST_CASE_TEMPLATE("models' shapes give the same bits in every batch" * doctest::test_suite("slow"),
                   T, __half, __nv_bfloat16) {
  for_each_card({80, 90}, [] {
    const int scale = is_emulated() ? 1 : 8;
    for (const auto& [n, k] :
         {std::pair(512 * scale, 1152), {768 * scale, 384}, {17040, 128 * scale}}) {
      for (const GemmCase& gemm :
           {int4_case<T>(n, k, 128, true), byte_case<T>(WeightFormat::kInt8, n, k),
            byte_case<T>(WeightFormat::kE4m3, n, k)}) {
        if (is_emulated()) {
          GemmCheck<T, T>(gemm, 130).run({1, 16, 33});
        } else {
          GemmCheck<T, float>(gemm, 1100)
              .run({1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 400});
        }
      }
    }
  });
}

TEST_CASE("weight-only products refuse what they cannot take") {
  const DeviceArray<std::uint8_t> memory(4096);
  std::uint8_t* data = memory.data();
  GemmProblem problem{.rows = 1,
                      .n = 16,
                      .k = 64,
                      .input = data,
                      .input_stride = 64,
                      .output = data,
                      .output_stride = 16};
  NarrowWeight weight{WeightFormat::kInt4, data, data, nullptr, 64};
  const char* cause = "";
  SUBCASE("outputs") { problem.n = 8, cause = "multiple of 16 outputs"; }
  SUBCASE("stride") { problem.input_stride = 68, cause = "68 apart"; }
  SUBCASE("alignment") { problem.output = data + 8, cause = "output must be"; }
  SUBCASE("group") { weight.group_size = 128, cause = "groups of 128"; }
  SUBCASE("zero points") { weight = {WeightFormat::kInt8, data, data, data}, cause = "only int4"; }
  CHECK_THROWS_WITH_AS(weight_only_gemm(problem, weight, nullptr), doctest::Contains(cause),
                       std::invalid_argument);
}

}  // namespace
}  // namespace trtstack::cuda::test
