#include "cpp/cpu/matrices.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "backends/cpu/number_formats.h"
#include "support/arithmetic.h"

namespace trtstack::testing {
namespace {

using Bytes = std::vector<std::uint8_t>;

double e4m3_value(int code) {
  const int exponent = code >> 3 & 15;
  const double magnitude =
      exponent == 0 ? std::ldexp(code & 7, -9) : std::ldexp(8 + (code & 7), exponent - 10);
  return code >= 128 ? -magnitude : magnitude;
}

// Writes a random element, and returns its value.
double draw_float(DataType element, std::mt19937& random, std::uint8_t* bytes) {
  if (element == DataType::kFloat8E4M3) {
    *bytes = random() % 127 + random() % 2 * 128;
    return e4m3_value(*bytes);
  }
  const float value = rounded_to(element, std::normal_distribution<float>(0, 0.2F)(random));
  auto bits = std::bit_cast<std::uint32_t>(value);
  if (element == DataType::kFloat16) bits = cpu::Float16(value).bits;
  if (element == DataType::kBFloat16) bits >>= 16U;
  std::memcpy(bytes, &bits, bytes_of(element, 1));
  return value;
}

Bytes draw_floats(Matrix& matrix, std::mt19937& random) {
  const int columns = matrix.weight.columns;
  const std::size_t size = bytes_of(matrix.weight.element, 1);
  Bytes data(size * round_up(matrix.weight.rows, 16) * columns);
  for (int r = 0; r < matrix.weight.rows; ++r) {
    for (int c = 0; c < columns; ++c) {
      std::uint8_t* place = &data[size * ((r / 16 * columns + c) * 16 + r % 16)];
      matrix.values[r * columns + c] = draw_float(matrix.weight.element, random, place);
    }
  }
  return data;
}

Bytes draw_integers(Matrix& matrix, Codes codes, std::mt19937& random) {
  const int columns = matrix.weight.columns;
  const int bits = matrix.weight.element == DataType::kInt4 ? 4 : 8;
  const int num_codes = 1 << bits;
  const int blocks = ceil_div(columns, 32);
  const int block_bytes = 32 + 64 * bits;
  Bytes data(ceil_div(matrix.weight.rows, 16) * blocks * block_bytes);
  for (int r = 0; r < matrix.weight.rows; ++r) {
    for (int b = 0; b < blocks; ++b) {
      std::uint8_t* block = &data[(r / 16 * blocks + b) * block_bytes];
      const cpu::Float16 scale(std::normal_distribution<float>(0, 1.0F / num_codes)(random));
      std::memcpy(block + 2 * (r % 16), &scale, 2);
      for (int c = 0; c < 32 && 32 * b + c < columns; ++c) {
        int code = static_cast<int>(random() % num_codes);
        if (codes != Codes::kRandom) code = codes == Codes::kLowest ? 0 : num_codes - 1;
        const int line = bits == 4 ? c / 8 : c / 4;
        const int shift = bits == 4 && c % 8 >= 4 ? 4 : 0;
        block[32 + 64 * line + 4 * (r % 16) + c % 4] |= code << shift;
        matrix.values[r * columns + 32 * b + c] =
            (code - num_codes / 2) * static_cast<float>(scale);
      }
    }
  }
  return data;
}

}  // namespace

Matrix add_matrix(Rig& rig, DataType element, int rows, int columns, Codes codes, unsigned seed) {
  const bool is_integer = element == DataType::kInt4 || element == DataType::kInt8;
  Matrix matrix{{.name = "w", .rows = rows, .columns = columns, .element = element},
                std::vector<double>(rows * columns)};
  Weight& weight = matrix.weight;
  weight.group_size = is_integer && columns % 32 == 0 ? 32 : columns;
  weight.layout = is_integer ? "cpu_integer_panels_v1" : "cpu_float_panels_v1";
  if (is_integer) weight.activations = ActivationFormat::kInt8Blocks;

  std::mt19937 random(rows * 1000 + columns + seed);
  const Bytes data =
      is_integer ? draw_integers(matrix, codes, random) : draw_floats(matrix, random);
  weight.data = rig.constant(data, DataType::kUint8);
  if (element == DataType::kFloat8E4M3 || (is_integer && columns % 32 != 0)) {
    const std::vector<float> scales = random_floats(rows, 7, is_integer ? 1 : 0.002F);
    weight.scales = rig.constant(scales);
    for (int i = 0; i < rows * columns; ++i) matrix.values[i] *= scales[i / columns];
  }
  return matrix;
}

}  // namespace trtstack::testing
