// Products with floating-point panels. Each output is one chain of fused multiply-adds over the
// columns, in whatever tile it falls.
#include <immintrin.h>

#include "backends/cpu/kernels/avx2.h"
#include "backends/cpu/kernels/avx2_tiles.h"

namespace trtstack::cpu::avx2 {
namespace {

// One column of a panel.
struct Column {
  __m256 halves[2];
};

__m128i load_16_bytes(const char* address) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(address));
}

struct Float32Format {
  static constexpr int kBytes = 4;
  static Column load(const char* address) {
    const auto* values = reinterpret_cast<const float*>(address);
    return {_mm256_loadu_ps(values), _mm256_loadu_ps(values + 8)};
  }
};

struct Float16Format {
  static constexpr int kBytes = 2;
  static Column load(const char* address) {
    return {_mm256_cvtph_ps(load_16_bytes(address)), _mm256_cvtph_ps(load_16_bytes(address + 16))};
  }
};

struct BFloat16Format {
  static constexpr int kBytes = 2;
  static Column load(const char* address) { return {widen(address), widen(address + 16)}; }
  static __m256 widen(const char* address) {
    const __m256i to_high_halves =
        _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                          -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16_bytes(address)), to_high_halves));
  }
};

// Moved into a float16's fields, an E4M3 reads as 1/256 of its value. So the sums are kept at
// 1/256 too, which changes no rounding.
struct Float8Format {
  static constexpr int kBytes = 1;
  static Column load(const char* address) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16_bytes(address)), 7);
    const __m256i halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted);
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  }
};

struct Int8Format {
  static constexpr int kBytes = 1;
  static Column load(const char* address) { return {widen(address), widen(address + 8)}; }
  static __m256 widen(const char* address) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(address)));
  }
};

template <class Format>
constexpr float kSumScale = 1;
template <>
constexpr float kSumScale<Float8Format> = 256;

struct Tile {
  const char* panels;
  const float* x;
  float* y;
  std::uintptr_t prefetch;
  std::ptrdiff_t prefetch_step;
};

template <class Format, int Rows, int Panels>
[[gnu::always_inline]] inline void multiply_tile(const FloatProduct& product, Tile tile) {
  const std::ptrdiff_t panel_bytes = product.panel_stride * Format::kBytes;
  const std::ptrdiff_t column_bytes = product.column_stride * Format::kBytes;
  const std::ptrdiff_t x_stride = product.x_stride;
  const std::ptrdiff_t y_stride = product.y_stride;
  constexpr int kVectors = 2 * Panels;

  __m256 sums[Rows * kVectors];
#pragma GCC unroll 12
  for (int i = 0; i < Rows * kVectors; ++i) {
    const float* y = tile.y + i / kVectors * y_stride + i % kVectors * 8;
    sums[i] = product.accumulate ? _mm256_loadu_ps(y) / kSumScale<Format> : _mm256_setzero_ps();
  }
#pragma GCC unroll 2
  for (const float* end = tile.x + product.num_columns; tile.x != end; ++tile.x) {
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) {
      prefetch(tile.prefetch + p * panel_bytes);
      const Column weights = Format::load(tile.panels + p * panel_bytes);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const __m256 x = _mm256_set1_ps(tile.x[r * x_stride]);
        const int i = r * kVectors + 2 * p;
        sums[i] = _mm256_fmadd_ps(x, weights.halves[0], sums[i]);
        sums[i + 1] = _mm256_fmadd_ps(x, weights.halves[1], sums[i + 1]);
      }
    }
    tile.panels += column_bytes;
    tile.prefetch += tile.prefetch_step;
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows * kVectors; ++i) {
    _mm256_storeu_ps(tile.y + i / kVectors * y_stride + i % kVectors * 8,
                     sums[i] * kSumScale<Format>);
  }
}

// Tiles `first` to `last` - 1, which have the same number of rows, times as many runs of panels as
// fit from `panel` on. Each tile prefetches its share. Returns the first panel left.
template <class Format, int Rows, int Panels>
int multiply_tiles(const FloatProduct& product, const RowTiles& tiles, int first, int last,
                   int panel) {
  const std::ptrdiff_t step =
      (product.column_stride * Format::kBytes + tiles.count - 1) / tiles.count;
  for (; panel + Panels <= product.num_panels; panel += Panels) {
    const char* panels =
        static_cast<const char*>(product.panels) + panel * product.panel_stride * Format::kBytes;
    const std::uintptr_t next =
        reinterpret_cast<std::uintptr_t>(panels) + product.prefetch_distance;
    for (int t = first; t < last; ++t) {
      const int row = tiles.first_row(t);
      multiply_tile<Format, Rows, Panels>(
          product, {.panels = panels,
                    .x = product.x + row * product.x_stride,
                    .y = product.y + row * product.y_stride + panel * kPanelRows,
                    .prefetch = next + t * step * product.num_columns,
                    .prefetch_step = step});
    }
  }
  return panel;
}

template <class Format>
void multiply(const FloatProduct& product) {
  constexpr int (*kByRows[kMaxTileRows])(const FloatProduct&, const RowTiles&, int, int, int) = {
      multiply_tiles<Format, 1, 1>, multiply_tiles<Format, 2, 1>, multiply_tiles<Format, 3, 1>,
      multiply_tiles<Format, 4, 1>, multiply_tiles<Format, 5, 1>, multiply_tiles<Format, 6, 1>};
  const RowTiles tiles = split_rows(product.num_rows);
  // A row or two make too few chains to hide an FMA's latency, so they take several panels at once.
  int panel = 0;
  if (product.num_rows == 1) {
    panel = multiply_tiles<Format, 1, 4>(product, tiles, 0, 1, panel);
    panel = multiply_tiles<Format, 1, 2>(product, tiles, 0, 1, panel);
  } else if (product.num_rows == 2) {
    panel = multiply_tiles<Format, 2, 2>(product, tiles, 0, 1, panel);
  }
  if (tiles.num_long > 0) kByRows[tiles.short_rows](product, tiles, 0, tiles.num_long, panel);
  kByRows[tiles.short_rows - 1](product, tiles, tiles.num_long, tiles.count, panel);
}

}  // namespace

void multiply_floats(const FloatProduct& product) {
  switch (product.element) {
    case DataType::kFloat16:
      return multiply<Float16Format>(product);
    case DataType::kBFloat16:
      return multiply<BFloat16Format>(product);
    case DataType::kFloat8E4M3:
      return multiply<Float8Format>(product);
    case DataType::kInt8:
      return multiply<Int8Format>(product);
    default:
      return multiply<Float32Format>(product);
  }
}

}  // namespace trtstack::cpu::avx2
