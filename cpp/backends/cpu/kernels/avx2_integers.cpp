// Products with integer panels.
//
// vpmaddubsw multiplies unsigned weights by signed activations and adds pairs into 16 bits. With
// weights of four bits, a whole block's sum fits there, so it is widened and scaled only once. An
// int8 weight is multiplied as its two nibbles. Block sums are exact, and each output adds them in
// order, in whatever tile it falls.
#include <immintrin.h>

#include "backends/cpu/kernels/avx2.h"

namespace trtstack::cpu::avx2 {
namespace {

constexpr int kMaxTileRows = 4;
constexpr int kSteps = kBlockColumns / kLaneColumns;
constexpr int kCacheLine = 64;
constexpr int kStreamDistance = 2048;

__m256i load(const void* address) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(address));
}

__m256i broadcast_word(const void* address) {
  return _mm256_broadcastd_epi32(_mm_loadu_si32(address));
}

__m256i low_nibbles(__m256i bytes) { return _mm256_and_si256(bytes, _mm256_set1_epi8(0x0F)); }
__m256i high_nibbles(__m256i bytes) { return low_nibbles(_mm256_srli_epi16(bytes, 4)); }

void add_products(__m256i& sums, __m256i nibbles, __m256i x) {
  sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(nibbles, x));
  // Stops the compiler from regrouping the additions, which spills registers.
  asm("" : "+x"(sums));
}

__m256i widen(__m256i sums, short factor) {
  return _mm256_madd_epi16(sums, _mm256_set1_epi16(factor));
}

template <int Bits>
__m256 load_scales(const WeightBlock<Bits>& block, int half) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(block.scales) + half));
}

void add_scaled(__m256& total, __m256i dots, __m256 scales, const ActivationBlock& x) {
  total = _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales * _mm256_set1_ps(x.scale), total);
}

template <int Rows>
[[gnu::always_inline]] inline void add_block(const WeightBlock<4>& block, const ActivationBlock* x,
                                             std::ptrdiff_t x_stride, __m256 (&totals)[Rows][2]) {
  __m256i sums[Rows][2];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    sums[r][0] = sums[r][1] = broadcast_word(&x[r * x_stride].nibble_correction);
  }
#pragma GCC unroll 8
  for (int step = 0; step < kSteps; ++step) {
    const auto nibbles = step % 2 == 0 ? low_nibbles : high_nibbles;
    const __m256i first = nibbles(load(block.codes[step / 2][0]));
    const __m256i second = nibbles(load(block.codes[step / 2][8]));
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const __m256i values = broadcast_word(x[r * x_stride].values + step * kLaneColumns);
      add_products(sums[r][0], first, values);
      add_products(sums[r][1], second, values);
    }
  }
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const __m256 scales = load_scales(block, half);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      add_scaled(totals[r][half], widen(sums[r][half], 1), scales, x[r * x_stride]);
    }
  }
}

template <int Rows>
[[gnu::always_inline]] inline void add_block(const WeightBlock<8>& block, const ActivationBlock* x,
                                             std::ptrdiff_t x_stride, __m256 (&totals)[Rows][2]) {
#pragma GCC unroll 1
  for (int half = 0; half < 2; ++half) {
    asm("" : "+r"(x));
    __m256i low_sums[Rows];
    __m256i high_sums[Rows];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      low_sums[r] = _mm256_setzero_si256();
      high_sums[r] = broadcast_word(&x[r * x_stride].nibble_correction);
    }
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
      const __m256i codes = load(block.codes[step][8 * half]);
      const __m256i low = low_nibbles(codes);
      const __m256i high = high_nibbles(codes);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const __m256i values = broadcast_word(x[r * x_stride].values + step * kLaneColumns);
        add_products(low_sums[r], low, values);
        add_products(high_sums[r], high, values);
      }
    }
    const __m256 scales = load_scales(block, half);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const __m256i dots = _mm256_add_epi32(widen(low_sums[r], 1), widen(high_sums[r], 16));
      add_scaled(totals[r][half], dots, scales, x[r * x_stride]);
    }
  }
}

template <int Bits>
struct Tile {
  const WeightBlock<Bits>* panel;
  const ActivationBlock* x;
  float* y;
  std::uintptr_t prefetch;  // an integer, because it may run past the matrix
  std::ptrdiff_t prefetch_step;
};

template <int Bits, int Rows>
void multiply_tile(const IntegerProduct& product, Tile<Bits> tile) {
  const int num_blocks = product.num_blocks;
  __m256 totals[Rows][2] = {};
  for (int b = 0; b < num_blocks; ++b) {
    for (int offset = 0; offset < tile.prefetch_step; offset += kCacheLine) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(tile.prefetch + offset));
    }
    tile.prefetch += tile.prefetch_step;
    add_block<Rows>(tile.panel[b], tile.x + b, num_blocks, totals);
  }
  for (int r = 0; r < Rows; ++r) {
    _mm256_storeu_ps(tile.y + r * product.y_stride, totals[r][0]);
    _mm256_storeu_ps(tile.y + r * product.y_stride + 8, totals[r][1]);
  }
}

template <int Bits>
void multiply(const IntegerProduct& product) {
  constexpr void (*kTiles[kMaxTileRows])(const IntegerProduct&, Tile<Bits>) = {
      multiply_tile<Bits, 1>, multiply_tile<Bits, 2>, multiply_tile<Bits, 3>,
      multiply_tile<Bits, 4>};
  constexpr int kBlockBytes = sizeof(WeightBlock<Bits>);
  const int num_tiles = (product.num_rows + kMaxTileRows - 1) / kMaxTileRows;
  const int short_rows = product.num_rows / num_tiles;
  const int num_long_tiles = product.num_rows % num_tiles;
  const int prefetch_step = (kBlockBytes + num_tiles - 1) / num_tiles;
  const int distance = num_tiles == 1 ? kStreamDistance : product.num_blocks * kBlockBytes;
  const auto* panel = static_cast<const WeightBlock<Bits>*>(product.panels);
  for (int p = 0; p < product.num_panels; ++p, panel += product.num_blocks) {
    Tile<Bits> tile{panel, product.x, product.y + p * kPanelRows,
                    reinterpret_cast<std::uintptr_t>(panel) + distance, prefetch_step};
    for (int t = 0; t < num_tiles; ++t) {
      const int rows = short_rows + (t < num_long_tiles ? 1 : 0);
      kTiles[rows - 1](product, tile);
      tile.x += rows * product.num_blocks;
      tile.y += rows * product.y_stride;
      tile.prefetch += prefetch_step * product.num_blocks;
    }
  }
}

}  // namespace

void multiply_integers(const IntegerProduct& product) {
  product.element == DataType::kInt4 ? multiply<4>(product) : multiply<8>(product);
}

}  // namespace trtstack::cpu::avx2
