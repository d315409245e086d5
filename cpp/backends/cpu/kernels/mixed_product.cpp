// MixedKernels for AVX-512. A whole row's sum stays in integers, so nearly every instruction is a
// dot product.
#include "backends/cpu/kernels/encoder_kernels.h"
#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::avx512 {
namespace {

using Block = WeightBlock<DataType::kInt8>;

constexpr int kRows = 6;  // of a tile
constexpr int kPanels = MixedProduct::kPanelMultiple;
constexpr int kChunkBlocks = 12;  // so many of a tile's panels stay in the L1 cache

RoundedRow round_mixed(const float* x, int count, float* scratch, std::int8_t* values) {
  static_assert(kMixedStride == kLanes);
  Ints peaks{};  // magnitudes as integers, among which NaN is the largest
  for (int first = 0; first < count; first += kMixedColumns) {
    Floats run[kMixedTerms];
#pragma GCC unroll 8
    for (int v = 0; v < kMixedTerms; ++v) run[v] = load(x + first + v * kLanes);
#pragma GCC unroll 3
    for (int distance = 1; distance < kMixedTerms; distance *= 2) {
#pragma GCC unroll 8
      for (int v = 0; v < kMixedTerms; ++v) {
        if ((static_cast<unsigned>(v) & static_cast<unsigned>(distance)) != 0) continue;
        const Floats difference = run[v] - run[v + distance];
        run[v] += run[v + distance];
        run[v + distance] = difference;
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kMixedTerms; ++v) {
      store(scratch + first + v * kLanes, run[v]);
      const Ints magnitude = bits_of(run[v]) & 0x7FFFFFFF;
      peaks = peaks > magnitude ? peaks : magnitude;
    }
  }
  const auto peak = __builtin_bit_cast(float, _mm512_reduce_max_epi32(raw(peaks)));
  const float inverse = peak > 0x1p-100F ? 127 / peak : 0;
  constexpr Ints kUnpacked{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  Ints sums{};
  for (int i = 0; i < count; i += 4 * kLanes) {
    const auto part = [&](int v) {
      return raw(round_to_ints(load(scratch + i + v * kLanes) * inverse));
    };
    const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32(part(0), part(1)),
                                             _mm512_packs_epi32(part(2), part(3)));
    _mm512_storeu_si512(values + i, _mm512_permutexvar_epi32(raw(kUnpacked), bytes));
    sums = add_dots(sums, Ints{} + 0x01010101, __builtin_bit_cast(Ints, bytes));
  }
  return {peak / 127, -level_offset(DataType::kInt8) * _mm512_reduce_add_epi32(raw(sums))};
}

// Within 2e-4, which is far below a step of the int8 that it is next rounded to.
[[gnu::always_inline]] inline Floats rough_gelu(Floats x) {
  x = larger(splat(-4), x);
  const Floats t = _mm512_min_ps(splat(4), x);
  const Floats square = t * t;
  Floats series = fma(splat(2.32309744e-8F), square, splat(-1.62464417e-6F));
  series = fma(series, square, splat(4.85524781e-5F));
  series = fma(series, square, splat(-8.20864540e-4F));
  series = fma(series, square, splat(8.81318835e-3F));
  series = fma(series, square, splat(-6.46899044e-2F));
  series = fma(series, square, splat(0.398004269F));
  return x * fma(series, t, splat(0.5F));
}

// Some blocks of kPanels panels.
struct Chunk {
  int panel;
  int first_block;
  int num_blocks;
  Ints* sums;  // [rows, kPanels], of the chunks before
};

// Each step asks for `lines` lines from `ahead` on, of each panel in turn.
template <int Rows>
[[gnu::noinline]] void multiply_tile(const MixedProduct& product, const Chunk& chunk, int row,
                                     std::uintptr_t ahead, int lines) {
  const std::ptrdiff_t columns = product.num_columns;
  const std::ptrdiff_t panel_blocks = columns / kBlockColumns;
  Ints* const kept = chunk.sums + row * kPanels;
  Ints sums[Rows * kPanels];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kPanels; ++i) {
    sums[i] = chunk.first_block > 0 ? kept[i] : Ints{} + product.rows[row + i / kPanels].correction;
  }
  const Block* block =
      static_cast<const Block*>(product.panels) + chunk.panel * panel_blocks + chunk.first_block;
  const std::int8_t* x = product.x + row * columns + chunk.first_block * kBlockColumns;
  const Block* const end = block + chunk.num_blocks;
  do {
    for (int line = 0; line < lines; ++line, ahead += kCacheLine) {
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the matrix
        __builtin_prefetch(reinterpret_cast<void*>(ahead + p * panel_blocks * sizeof(Block)), 0, 2);
      }
    }
#pragma GCC unroll 8
    for (int step = 0; step < kBlockColumns / kLaneColumns; ++step) {
      Ints weights[kPanels];
#pragma GCC unroll 4
      for (int p = 0; p < kPanels; ++p)
        weights[p] = load<Ints>(block[p * panel_blocks].codes[step]);
#pragma GCC unroll 24
      for (int i = 0; i < Rows * kPanels; ++i) {
        const auto four = load<std::int32_t>(x + i / kPanels * columns + step * kLaneColumns);
        sums[i] = add_dots(sums[i], weights[i % kPanels], Ints{} + four);
      }
    }
    x += kBlockColumns;
  } while (++block != end);
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kPanels; ++i) kept[i] = sums[i];
}

template <bool kGelu>
void finish_rows(const MixedProduct& product, const Chunk& chunk, int first_row, int num_rows) {
  const std::ptrdiff_t first = std::ptrdiff_t{chunk.panel} * kPanelRows;
  Floats scales[kPanels], biases[kPanels];
#pragma GCC unroll 4
  for (int p = 0; p < kPanels; ++p) {
    scales[p] = load(product.scales + first + p * kLanes);
    biases[p] = product.bias != nullptr ? load(product.bias + first + p * kLanes) : Floats{};
  }
  for (int row = first_row; row < first_row + num_rows; ++row) {
    const float scale = product.rows[row].scale;
    const Ints* sums = chunk.sums + row * kPanels;
    float* y = product.y + row * product.y_stride + first;
#pragma GCC unroll 4
    for (int p = 0; p < kPanels; ++p) {
      const Floats value = fma(to_floats(sums[p]) * scale, scales[p], biases[p]);
      store(y + p * kLanes, kGelu ? rough_gelu(value) : value);
    }
  }
}

void multiply_mixed(const MixedProduct& product) {
  static constexpr decltype(&multiply_tile<1>) kByRows[kRows] = {
      multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
      multiply_tile<4>, multiply_tile<5>, multiply_tile<6>};
  constexpr int kBlockLines = (sizeof(Block) + kCacheLine - 1) / kCacheLine;
  const int num_blocks = product.num_columns / kBlockColumns;
  const RowTiles tiles = split_rows<kRows>(product.num_rows);
  const int lines = (kBlockLines + tiles.count - 1) / tiles.count;
  Ints sums[MixedProduct::kMaxRows * kPanels];
  for (int panel = product.first_panel; panel < product.end_panel; panel += kPanels) {
    for (int first = 0; first < num_blocks; first += kChunkBlocks) {
      const bool is_last = first + kChunkBlocks >= num_blocks;
      const Chunk chunk{panel, first, is_last ? num_blocks - first : kChunkBlocks, sums};
      // Between them, the tiles fetch the next chunk.
      const std::ptrdiff_t next = std::ptrdiff_t{panel + (is_last ? kPanels : 0)} * num_blocks +
                                  (is_last ? 0 : first + kChunkBlocks);
      const auto ahead = reinterpret_cast<std::uintptr_t>(product.panels) + next * sizeof(Block);
      for (int t = 0; t < tiles.count; ++t) {
        const int row = tiles.first_row(t);
        kByRows[tiles.rows(t) - 1](product, chunk, row,
                                   ahead + std::size_t{kCacheLine} * t * lines * chunk.num_blocks,
                                   t * lines < kBlockLines ? lines : 0);
        if (!is_last) continue;
        (product.has_gelu ? finish_rows<true> : finish_rows<false>)(product, chunk, row,
                                                                    tiles.rows(t));
      }
    }
  }
}

}  // namespace

extern const MixedKernels kMixedKernels;
constinit const MixedKernels kMixedKernels{round_mixed, multiply_mixed};

}  // namespace trtstack::cpu::avx512
