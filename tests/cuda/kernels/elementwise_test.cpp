// The general elementwise kernel against float64, and the one that places columns.
#include "elementwise/elementwise.h"

#include <doctest/doctest.h>

#include <algorithm>

#include "cuda/support/data.h"
#include "cuda/support/device_array.h"
#include "elementwise/columns.h"

namespace trtstack::cuda::test {
namespace {

constexpr int kRows = 3;
constexpr int kHeadSize = 96;
constexpr int kPairs = 36;
constexpr int kWidth = 11 * kHeadSize;  // more than one block's
constexpr std::size_t kSize = std::size_t{kRows} * kWidth;

template <typename T>
ElementwiseArguments arguments_for(const DeviceArray<T>& input, const DeviceArray<T>& output) {
  return {.type = std::is_same_v<T, __half> ? HalfType::kFloat16 : HalfType::kBFloat16,
          .float32 = std::is_same_v<T, float>,
          .rows = kRows,
          .width = kWidth,
          .input = input.data(),
          .output = output.data()};
}

template <typename T>
constexpr double kBound = std::is_same_v<T, float>    ? 1e-5
                          : std::is_same_v<T, __half> ? 0x1p-11
                                                      : 0x1p-8;

TEST_CASE_TEMPLATE("the steps run in order, and round once", T, __half, __nv_bfloat16, float) {
  const auto x = random_normal<T>(kSize, 1);
  const auto factor = random_normal<T>(kSize, 2);
  const auto addend = random_normal<T>(kSize, 3);
  const auto gains = random_normal<float>(kWidth, 4);
  const auto bias = random_normal<float>(kWidth, 5);
  std::vector<double> expected;
  for (std::size_t i = 0; i < kSize; ++i) {
    const double product = to_double(x[i]) * 0.75 * gains[i % kWidth] * to_double(factor[i]);
    const double y = product + to_double(addend[i]) + bias[i % kWidth];
    expected.push_back(2 * std::tanh(y / (1 + std::exp(-y)) / 2));
  }
  const DeviceArray<T> input(x), factors(factor), addends(addend), output(kSize);
  const DeviceArray<float> device_gains(gains), device_bias(bias);
  ElementwiseArguments arguments = arguments_for(input, output);
  arguments.scale = 0.75F;
  arguments.gains = device_gains.data();
  arguments.factor = factors.data();
  arguments.addend = addends.data();
  arguments.bias = device_bias.data();
  arguments.function = ActivationFunction::kSilu;
  arguments.soft_cap = 2;
  launch_elementwise(arguments, nullptr);
  CHECK(relative_error(output.download(), expected) < kBound<T>);

  const std::vector<T> first_row = output.download(0, kWidth);
  arguments.rows = 1;
  launch_elementwise(arguments, nullptr);
  CHECK(same_bits(output.download(0, kWidth), first_row));
}

TEST_CASE_TEMPLATE("part of each head rotates, in either pairing", T, __half, __nv_bfloat16) {
  const auto x = random_normal<T>(kSize, 1);
  const auto table = random_normal<float>(std::size_t{kRows} * 2 * kPairs, 2);
  const DeviceArray<T> input(x), output(kSize);
  const DeviceArray<float> device_table(table);
  for (const bool interleaved : {false, true}) {
    std::vector<double> expected(kSize);
    for (std::size_t i = 0; i < kSize; ++i) expected[i] = to_double(x[i]);
    for (std::size_t head = 0; head < kSize; head += kHeadSize) {
      for (std::size_t pair = 0; pair < kPairs; ++pair) {
        const float* turn = &table[head / kWidth * 2 * kPairs + pair];
        const std::size_t low = head + (interleaved ? 2 * pair : pair);
        const std::size_t high = low + (interleaved ? 1 : kPairs);
        expected[low] = to_double(x[low]) * turn[0] - to_double(x[high]) * turn[kPairs];
        expected[high] = to_double(x[high]) * turn[0] + to_double(x[low]) * turn[kPairs];
      }
    }
    ElementwiseArguments arguments = arguments_for(input, output);
    arguments.rope_table = device_table.data();
    arguments.rope_pairs = kPairs;
    arguments.head_size = kHeadSize;
    arguments.interleaved = interleaved;
    launch_elementwise(arguments, nullptr);
    CHECK(relative_error(output.download(), expected) < kBound<T>);
  }
}

TEST_CASE("a scale by position, in place, leaves the other columns alone") {
  const auto x = random_normal<__half>(kSize, 1);
  const DeviceArray<__half> matrix(x);
  const DeviceArray<std::int32_t> positions(std::vector{99, 100, 399});
  const std::vector factors{1.0, 1 + 0.5 * std::log(2), 1 + 0.5 * std::log(4)};
  std::vector<double> expected;
  for (std::size_t i = 0; i < kSize; ++i) {
    expected.push_back(to_double(x[i]) * (i % kWidth < 40 ? factors[i / kWidth] : 1));
  }
  ElementwiseArguments arguments = arguments_for(matrix, matrix);
  arguments.width = 40;
  arguments.stride = kWidth;
  arguments.positions = positions.data();
  arguments.beta = 0.5F;
  arguments.period = 100;
  launch_elementwise(arguments, nullptr);
  CHECK(relative_error(matrix.download(), expected) < kBound<__half>);
  arguments.width = 44;
  CHECK_THROWS_WITH(launch_elementwise(arguments, nullptr), doctest::Contains("multiple of 8"));
}

TEST_CASE("columns land in their places, with zeros between") {
  const auto wide = random_normal<__half>(kSize, 1);
  const auto narrow = random_normal<__half>(std::size_t{kRows} * 16, 2);
  std::vector<__half> expected(kSize, __half(0.0F));
  for (std::size_t row = 0; row < kRows; ++row) {
    std::copy_n(&narrow[row * 16], 16, &expected[row * kWidth + 8]);
    std::copy_n(&wide[row * kWidth + 24], 1000, &expected[row * kWidth + 40]);
  }
  const DeviceArray<__half> a(narrow), b(wide), output(kSize);
  ColumnsArguments arguments{
      kRows, kWidth, {{a.data(), 16, 0, 16, 8}, {b.data(), kWidth, 24, 1000, 40}}, output.data()};
  launch_columns(arguments, nullptr);
  CHECK(same_bits(output.download(), expected));
  arguments.pieces[0].first = 4;
  CHECK_THROWS_WITH(launch_columns(arguments, nullptr), doctest::Contains("8 at a time"));
}

}  // namespace
}  // namespace trtstack::cuda::test
