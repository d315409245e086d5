// Products with integer panels, for the sets that sum four byte products into a 32-bit lane.
// Block sums are exact, and each output adds them in order, in whatever tile it falls.
#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::TRTSTACK_SIMD {
namespace {

constexpr int kSteps = kBlockColumns / kLaneColumns;
// A tile keeps an integer and a float sum for each output, in three quarters of the registers.
constexpr int kTilePanels = kPanelVectors == 1 ? 2 : 1;
constexpr int kMaxTileRows = kRegisters * 3 / 8 / (kTilePanels * kPanelVectors);
// So few rows wait on memory, which delivers one stream fastest: they take one panel at a time, and
// prefetch this far ahead.
constexpr int kMaxStreamingRows = 2;
constexpr int kStreamDistance = 6144;

// Where a tile prefetches, and how many bytes with each block.
struct Prefetch {
  std::uintptr_t address;
  int step;
};

Ints splat_word(const void* address) { return Ints{} + load<std::int32_t>(address); }

template <int Bits>
[[gnu::always_inline]] inline Ints codes_of(const WeightBlock<Bits>& block, int step, int vector) {
  const Ints bytes = load<Ints>(block.codes[step * Bits / 8][vector * kLanes]);
  if constexpr (Bits == 4) return (bytes >> (step % 2 * 4)) & 0x0F0F0F0F;
  return kSignedCodes ? bytes ^ static_cast<std::int32_t>(0x80808080U) : bytes;
}

// What cancels the offset that codes_of() leaves in.
template <int Bits>
Ints correction_of(const ActivationBlock& x) {
  if constexpr (Bits == 4) return splat_word(&x.nibble_correction);
  return kSignedCodes ? Ints{} : splat_word(&x.nibble_correction) << 4;
}

template <int Bits, int Rows, int Panels>
void multiply_tile(const IntegerProduct& product, int first_row, int first_panel, Prefetch ahead) {
  constexpr int kVectors = Panels * kPanelVectors;
  const std::ptrdiff_t num_blocks = product.num_blocks;
  const auto* block =
      static_cast<const WeightBlock<Bits>*>(product.panels) + first_panel * num_blocks;
  const ActivationBlock* x = product.x + first_row * num_blocks;
  const auto block_of = [&](int v) -> auto& { return block[v / kPanelVectors * num_blocks]; };

  Floats sums[Rows * kVectors];
#pragma GCC unroll 12
  for (Floats& sum : sums) sum = Floats{};
  for (const ActivationBlock* end = x + num_blocks; x != end; ++x, ++block) {
    for (int offset = 0; offset < ahead.step; offset += kCacheLine)
      prefetch(ahead.address + offset);
    ahead.address += ahead.step;

    Ints dots[Rows * kVectors];
#pragma GCC unroll 12
    for (int i = 0; i < Rows * kVectors; ++i) {
      dots[i] = correction_of<Bits>(x[i / kVectors * num_blocks]);
    }
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
      Ints codes[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) codes[v] = codes_of(block_of(v), step, v % kPanelVectors);
#pragma GCC unroll 12
      for (int i = 0; i < Rows * kVectors; ++i) {
        const Ints four = splat_word(x[i / kVectors * num_blocks].values + step * kLaneColumns);
        dots[i] = add_dots(dots[i], codes[i % kVectors], four);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < Rows * kVectors; ++i) {
      const Floats scales =
          widen_float16(block_of(i % kVectors).scales + i % kPanelVectors * kLanes);
      sums[i] = fma(to_floats(dots[i]), scales * x[i / kVectors * num_blocks].scale, sums[i]);
    }
  }
  float* y = product.y + first_row * product.y_stride + first_panel * kPanelRows;
#pragma GCC unroll 12
  for (int i = 0; i < Rows * kVectors; ++i) {
    store(y + i / kVectors * product.y_stride + i % kVectors * kLanes, sums[i]);
  }
}

template <int Bits, int Panels, int Rows = kMaxTileRows>
void multiply_rows(int rows, const IntegerProduct& product, int first_row, int first_panel,
                   Prefetch ahead) {
  if (rows == Rows)
    return multiply_tile<Bits, Rows, Panels>(product, first_row, first_panel, ahead);
  if constexpr (Rows > 1)
    multiply_rows<Bits, Panels, Rows - 1>(rows, product, first_row, first_panel, ahead);
}

// All rows times runs of `Panels` panels from `panel` on. The tiles of a run share the prefetching
// of the next. Returns the first panel left.
template <int Bits, int Panels>
int multiply_panels(const IntegerProduct& product, int panel) {
  constexpr int kBlockBytes = sizeof(WeightBlock<Bits>);
  const RowTiles tiles = split_rows<kMaxTileRows>(product.num_rows);
  const std::ptrdiff_t panel_bytes = std::ptrdiff_t{kBlockBytes} * product.num_blocks;
  const std::ptrdiff_t distance =
      tiles.count * Panels == 1 ? kStreamDistance : Panels * panel_bytes;
  const int step = (Panels * kBlockBytes + tiles.count - 1) / tiles.count;
  for (; panel + Panels <= product.num_panels; panel += Panels) {
    Prefetch ahead{
        reinterpret_cast<std::uintptr_t>(product.panels) + panel * panel_bytes + distance, step};
    for (int t = 0; t < tiles.count; ++t, ahead.address += step * product.num_blocks) {
      multiply_rows<Bits, Panels>(tiles.rows(t), product, tiles.first_row(t), panel, ahead);
    }
  }
  return panel;
}

template <int Bits>
void multiply(const IntegerProduct& product) {
  const bool streams = product.num_rows <= kMaxStreamingRows;
  multiply_panels<Bits, 1>(product, streams ? 0 : multiply_panels<Bits, kTilePanels>(product, 0));
}

}  // namespace

void multiply_integers(const IntegerProduct& product) {
  product.element == DataType::kInt4 ? multiply<4>(product) : multiply<8>(product);
}

}  // namespace trtstack::cpu::TRTSTACK_SIMD
