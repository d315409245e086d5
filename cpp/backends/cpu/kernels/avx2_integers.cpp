// Products with integer panels.
//
// vpmaddubsw multiplies unsigned weights by signed activations and adds pairs into 16 bits. With
// weights of four bits, a whole block's sum fits there, so it is widened and scaled only once. An
// int8 weight is multiplied as its two nibbles. Block sums are exact, and each output adds them in
// order, in whatever tile it falls.
#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::avx2 {
namespace {

// A tile is this many rows times a panel: 12 of the 16 registers then hold sums.
constexpr int kMaxTileRows = 6;
constexpr int kSteps = kBlockColumns / kLaneColumns;

// The two vectors of nibbles that one broadcast of activations multiplies. For int4, they are the
// two halves of the panel. For int8, they are the low and high nibbles of one half, and the other
// half takes a second pass.
struct Nibbles {
  __m256i vectors[2];
};

__m256i load_bytes(const void* address) {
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
  return {nibble_at(load_bytes(line[0]), step % 2 * 4),
          nibble_at(load_bytes(line[8]), step % 2 * 4)};
}

[[gnu::always_inline]] inline Nibbles nibbles_of(const WeightBlock<8>& block, int pass, int step) {
  const __m256i bytes = load_bytes(block.codes[step][8 * pass]);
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

// Some rows of activations, and their sums.
struct Tile {
  const ActivationBlock* x;
  std::ptrdiff_t x_stride;
  float* y;
  std::ptrdiff_t y_stride;
};

// Where in the first panel's stream a tile prefetches, and how far that moves with each block.
struct Prefetch {
  std::uintptr_t address;
  int step;
  int turn;  // the block at which it reaches the panel's end, and turns to the panels that follow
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

// The panels advance side by side, because memory delivers several streams faster than one.
template <int Bits, int Rows>
void multiply_tile(const IntegerProduct& product, int first_row, Prefetch ahead) {
  const int num_panels = product.num_panels;
  const std::ptrdiff_t num_blocks = product.num_blocks;
  const std::size_t panel_bytes = num_blocks * sizeof(WeightBlock<Bits>);
  const auto* panels = static_cast<const WeightBlock<Bits>*>(product.panels);
  const ActivationBlock* x = product.x + first_row * num_blocks;
  const std::ptrdiff_t y_stride = product.y_stride;
  float* const y = product.y + first_row * y_stride;
  for (int r = 0; r < Rows; ++r) {
    __builtin_memset(y + r * y_stride, 0, sizeof(float) * kPanelRows * num_panels);
  }
  for (int b = 0; b < num_blocks; ++b, ahead.address += ahead.step) {
    if (b == ahead.turn) ahead.address += (num_panels - 1) * panel_bytes;
    for (int p = 0; p < num_panels; ++p) {
#pragma GCC unroll 9
      for (std::size_t offset = 0; offset < sizeof(WeightBlock<Bits>); offset += kCacheLine) {
        prefetch(ahead.address + p * panel_bytes + offset);
      }
      const Tile tile{x + b, num_blocks, y + p * kPanelRows, y_stride};
#pragma GCC unroll 2
      for (int pass = 0; pass < Bits / 4; ++pass) {
        add_block<Bits, Rows>(panels[p * num_blocks + b], pass, tile);
      }
    }
  }
}

template <int Bits>
void multiply(const IntegerProduct& product) {
  constexpr void (*kTiles[kMaxTileRows])(const IntegerProduct&, int, Prefetch) = {
      multiply_tile<Bits, 1>, multiply_tile<Bits, 2>, multiply_tile<Bits, 3>,
      multiply_tile<Bits, 4>, multiply_tile<Bits, 5>, multiply_tile<Bits, 6>};
  constexpr int kBlockBytes = sizeof(WeightBlock<Bits>);
  const auto start = reinterpret_cast<std::uintptr_t>(product.panels);
  const int num_blocks = product.num_blocks;
  if (product.num_rows <= kMaxTileRows) {
    constexpr int kBlocksAhead = 16 / Bits;
    return kTiles[product.num_rows - 1](
        product, 0,
        {start + std::size_t{kBlockBytes} * kBlocksAhead, kBlockBytes, num_blocks - kBlocksAhead});
  }
  // Several tiles share the prefetching of the panels that follow.
  const RowTiles tiles = split_rows<kMaxTileRows>(product.num_rows);
  Prefetch ahead{.address = start + std::size_t{kBlockBytes} * num_blocks * product.num_panels,
                 .step = (kBlockBytes + tiles.count - 1) / tiles.count,
                 .turn = num_blocks};
  for (int t = 0; t < tiles.count; ++t) {
    kTiles[tiles.rows(t) - 1](product, tiles.first_row(t), ahead);
    ahead.address += ahead.step * num_blocks;
  }
}

}  // namespace

void multiply_integers(const IntegerProduct& product) {
  product.element == DataType::kInt4 ? multiply<4>(product) : multiply<8>(product);
}

}  // namespace trtstack::cpu::avx2
