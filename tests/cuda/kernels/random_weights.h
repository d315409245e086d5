// Random bytes in each packed layout of docs/internals/layouts.md, and the matrix they mean.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/support/data.h"
#include "weight_only_gemm/weight_only_gemm.h"

namespace trtstack::cuda::test {

struct RandomWeight {
  std::optional<WeightFormat> format;  // unset for 16 bits
  int group_size = 0;
  std::vector<float> values;  // [n, k]
  std::vector<std::uint8_t> data;
  std::vector<std::uint8_t> scales;
  std::vector<std::uint8_t> zero_points;
};

template <typename T>
std::vector<std::uint8_t> bytes_in(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(values.data());
  return {bytes, bytes + values.size() * sizeof(T)};
}

template <typename T>
RandomWeight random_16bit(int n, int k, unsigned seed) {
  const auto values = random_normal<T>(std::size_t{1} * n * k, seed, 0.1F);
  return {.values = {values.begin(), values.end()}, .data = bytes_in(values)};
}

template <typename T>
RandomWeight random_int4(int n, int k, int group_size, bool has_zero_points, unsigned seed) {
  const int tiles = (k + 63) / 64;
  const int groups = k / group_size;
  const auto words = random_integers<std::uint32_t>(int4_data_bytes(n, k) / 4, seed, 0, 0xFFFFFFFF);
  const auto scales = random_normal<T>(int4_scale_bytes(n, k, group_size) / 2, seed + 1, 0.02F);
  const int limit = has_zero_points ? 8 : 0;
  const auto zeros = random_integers<float>(scales.size(), seed + 2, -limit, limit);

  RandomWeight weight{WeightFormat::kInt4, group_size, {}, bytes_in(words), bytes_in(scales), {}};
  if (has_zero_points) weight.zero_points = bytes_in<T>({zeros.begin(), zeros.end()});
  for (int row = 0; row < n; ++row) {
    for (int input = 0; input < k; ++input) {
      const int lane = row % 8 * 4 + input % 8 / 2;
      const int nibble = row % 16 / 8 + input % 16 / 8 * 2 + input % 2 * 4;
      const std::uint32_t word =
          words[((row / 16 * tiles + input / 64) * 32 + lane) * 4 + input % 64 / 16];
      const int group = ((row / 16 * groups + input / group_size) * 8 + row % 8) * 2 + row % 16 / 8;
      const float value = static_cast<float>(word >> (4 * nibble) & 15) - 8;
      weight.values.push_back((value - zeros[group]) * static_cast<float>(scales[group]));
    }
  }
  return weight;
}

// Every byte but E4M3's two NaNs.
inline RandomWeight random_8bit(WeightFormat format, int n, int k, unsigned seed) {
  const auto value_of = [format](std::uint8_t byte) -> float {
    if (format == WeightFormat::kInt8) return static_cast<std::int8_t>(byte);
    __nv_fp8_e4m3 value;
    value.__x = byte;
    return static_cast<float>(value);
  };
  const auto scales = random_normal<float>(n, seed + 1, 0.001F);
  RandomWeight weight{.format = format,
                      .data = random_integers<std::uint8_t>(std::size_t{1} * n * k, seed, 0, 255),
                      .scales = bytes_in(scales)};
  for (std::size_t i = 0; i < weight.data.size(); ++i) {
    if (std::isnan(value_of(weight.data[i]))) --weight.data[i];
    weight.values.push_back(value_of(weight.data[i]) * scales[i / k]);
  }
  return weight;
}

}  // namespace trtstack::cuda::test
