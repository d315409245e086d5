// Products with floating-point panels, in float32.
#include "backends/cpu/kernels/float_tiles.h"

namespace trtstack::cpu::TRTSTACK_SIMD {
namespace {

struct PairedBFloat16 : Format<2, load<Floats>> {
  static constexpr int kColumns = 2;

  static Floats widen(const char* address, int column) {
    const Ints pairs = load<Ints>(address);
    return from_bits(column == 0 ? pairs << 16 : pairs & -0x10000);
  }
};

template <class Format, int Rows = kMaxLoneRows>
void multiply_side_by_side(const LoneProducts& products) {
  if constexpr (Rows > 1) {
    if (products.num_rows < Rows) return multiply_side_by_side<Format, Rows - 1>(products);
  }
  constexpr int kVectorBytes = kLanes * Format::kBytes;
  constexpr int kPrefetchBytes = 2048;
  const LoneProducts::Row* rows = products.rows;
  Floats sums[Rows][kPanelVectors] = {};
  for (std::ptrdiff_t c = 0; c < products.num_columns; ++c) {
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const char* column =
          static_cast<const char*>(rows[r].panel) + c * kPanelVectors * kVectorBytes;
      prefetch(reinterpret_cast<std::uintptr_t>(column) + kPrefetchBytes);
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] =
            fma(splat(rows[r].x[c]), Format::widen(column + v * kVectorBytes, 0), sums[r][v]);
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * kPanelVectors; ++i) {
    const int r = i / kPanelVectors;
    store(rows[r].y + i % kPanelVectors * kLanes, sums[r][i % kPanelVectors] * rows[r].scale);
  }
}

}  // namespace

void multiply_lone_rows(const LoneProducts& products) {
  products.element == DataType::kFloat16 ? multiply_side_by_side<Format<2, widen_float16>>(products)
                                         : multiply_side_by_side<Format<4, load<Floats>>>(products);
}

void multiply_floats(const FloatProduct& product) {
  switch (product.element) {
    case DataType::kFloat16:
      return multiply_in_tiles<Format<2, widen_float16>>(product);
    case DataType::kBFloat16:
      return product.is_paired ? multiply_in_tiles<PairedBFloat16>(product)
                               : multiply_in_tiles<Format<2, widen_bfloat16>>(product);
    case DataType::kFloat8E4M3:
      return multiply_in_tiles<Format<1, widen_float8, 256>>(product);
    case DataType::kInt8:
      return multiply_in_tiles<Format<1, widen_int8>>(product);
    default:
      return multiply_in_tiles<Format<4, load<Floats>>>(product);
  }
}

}  // namespace trtstack::cpu::TRTSTACK_SIMD
