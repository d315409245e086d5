// Products with integer panels.
//
// vpmaddubsw multiplies unsigned weights by signed activations and adds pairs into 16 bits. With
// weights of four bits, a whole block's sum fits there, so it is widened and scaled only once. An
// int8 weight is multiplied as its two nibbles. Block sums are exact, and each output adds them in
// order, in whatever tile it falls.
#include <immintrin.h>

#include "backends/cpu/kernels/avx2.h"
#include "backends/cpu/kernels/avx2_tiles.h"

namespace trtstack::cpu::avx2 {
namespace {

// How far ahead a lone tile prefetches. Several tiles prefetch the next panel between them.
constexpr int kStreamDistance = 2048;
constexpr int kCacheLine = 64;
constexpr int kSteps = kBlockColumns / kLaneColumns;

// The two vectors of nibbles that one broadcast of activations multiplies. For int4, they are the
// two halves of the panel. For int8, they are the low and high nibbles of one half, and the other
// half takes a second pass.
struct Nibbles {
  __m256i vectors[2];
};

__m256i load(const void* address) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(address));
}

__m256i broadcast_word(const void* address) {
  return _mm256_broadcastd_epi32(_mm_loadu_si32(address));
}

__m256i nibble_at(__m256i bytes, int shift) {
  return _mm256_and_si256(_mm256_srli_epi16(bytes, shift), _mm256_set1_epi8(0x0F));
}

[[gnu::always_inline]] inline Nibbles nibbles_of(const WeightBlock<4>& block, int /*pass*/,
                                                 int step) {
  const auto& line = block.codes[step / 2];
  return {nibble_at(load(line[0]), step % 2 * 4), nibble_at(load(line[8]), step % 2 * 4)};
}

[[gnu::always_inline]] inline Nibbles nibbles_of(const WeightBlock<8>& block, int pass, int step) {
  const __m256i bytes = load(block.codes[step][8 * pass]);
  return {nibble_at(bytes, 0), nibble_at(bytes, 4)};
}

template <int Bits>
__m256 scales_of(const WeightBlock<Bits>& block, int half) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(block.scales) + half));
}

void add_products(__m256i& sums, __m256i nibbles, __m256i x) {
  sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(nibbles, x));
  // Stops the compiler from regrouping the additions, which spills registers.
  asm("" : "+x"(sums));
}

__m256i widen(__m256i sums, short factor) {
  return _mm256_madd_epi16(sums, _mm256_set1_epi16(factor));
}

void add_scaled(float* y, __m256i dots, __m256 scales) {
  _mm256_storeu_ps(y, _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales, _mm256_loadu_ps(y)));
}

// Some rows of activations, and their sums for one panel.
struct Tile {
  const ActivationBlock* x;
  std::ptrdiff_t x_stride;
  float* y;
  std::ptrdiff_t y_stride;
  std::uintptr_t prefetch;
  int prefetch_step;  // for each block
};

template <int Bits, int Rows>
[[gnu::always_inline]] inline void add_block(const WeightBlock<Bits>& block, int pass,
                                             const Tile& tile) {
  __m256i sums[Rows][2];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    sums[r][1] = broadcast_word(&tile.x[r * tile.x_stride].nibble_correction);
    sums[r][0] = Bits == 4 ? sums[r][1] : _mm256_setzero_si256();
  }
#pragma GCC unroll 8
  for (int step = 0; step < kSteps; ++step) {
    const Nibbles nibbles = nibbles_of(block, pass, step);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const __m256i x = broadcast_word(tile.x[r * tile.x_stride].values + step * kLaneColumns);
      add_products(sums[r][0], nibbles.vectors[0], x);
      add_products(sums[r][1], nibbles.vectors[1], x);
    }
  }
  const __m256 scales[2] = {scales_of(block, pass), scales_of(block, 1)};
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    const __m256 x_scale = _mm256_set1_ps(tile.x[r * tile.x_stride].scale);
    float* y = tile.y + r * tile.y_stride;
    if constexpr (Bits == 4) {
      add_scaled(y, widen(sums[r][0], 1), scales[0] * x_scale);
      add_scaled(y + 8, widen(sums[r][1], 1), scales[1] * x_scale);
    } else {
      const __m256i dots = _mm256_add_epi32(widen(sums[r][0], 1), widen(sums[r][1], 16));
      add_scaled(y + 8 * pass, dots, scales[0] * x_scale);
    }
  }
}

template <int Bits, int Rows>
void multiply_tile(const WeightBlock<Bits>* panel, int num_blocks, Tile tile) {
  for (int r = 0; r < Rows; ++r) {
    __builtin_memset(tile.y + r * tile.y_stride, 0, kPanelRows * sizeof(float));
  }
  for (int b = 0; b < num_blocks; ++b, ++tile.x, tile.prefetch += tile.prefetch_step) {
#pragma GCC unroll 9
    for (std::size_t offset = 0; offset < sizeof(WeightBlock<Bits>); offset += kCacheLine) {
      prefetch(tile.prefetch + offset);
    }
#pragma GCC unroll 2
    for (int pass = 0; pass < Bits / 4; ++pass) add_block<Bits, Rows>(panel[b], pass, tile);
  }
}

template <int Bits>
void multiply(const IntegerProduct& product) {
  constexpr void (*kTiles[kMaxTileRows])(const WeightBlock<Bits>*, int, Tile) = {
      multiply_tile<Bits, 1>, multiply_tile<Bits, 2>, multiply_tile<Bits, 3>,
      multiply_tile<Bits, 4>, multiply_tile<Bits, 5>, multiply_tile<Bits, 6>};
  constexpr int kBlockBytes = sizeof(WeightBlock<Bits>);
  const RowTiles tiles = split_rows(product.num_rows);
  const int distance = tiles.count == 1 ? kStreamDistance : product.num_blocks * kBlockBytes;
  const auto* panel = static_cast<const WeightBlock<Bits>*>(product.panels);
  for (int p = 0; p < product.num_panels; ++p, panel += product.num_blocks) {
    Tile tile{.x = product.x,
              .x_stride = product.num_blocks,
              .y = product.y + p * kPanelRows,
              .y_stride = product.y_stride,
              .prefetch = reinterpret_cast<std::uintptr_t>(panel) + distance,
              .prefetch_step = (kBlockBytes + tiles.count - 1) / tiles.count};
    for (int t = 0; t < tiles.count; ++t) {
      const int rows = tiles.rows(t);
      kTiles[rows - 1](panel, product.num_blocks, tile);
      tile.x += rows * tile.x_stride;
      tile.y += rows * tile.y_stride;
      tile.prefetch += tile.prefetch_step * product.num_blocks;
    }
  }
}

}  // namespace

void multiply_integers(const IntegerProduct& product) {
  product.element == DataType::kInt4 ? multiply<4>(product) : multiply<8>(product);
}

}  // namespace trtstack::cpu::avx2
