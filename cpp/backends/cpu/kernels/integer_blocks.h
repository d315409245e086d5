// What the integer products of all sets share: reading a block of weights, and the walk over them.
//
// A block is unpacked once, and then meets every row of x. Its sums are exact, and each output
// scales and adds them in order. So all sets, and all shapes of tile, give the same bits.
#pragma once

#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::TRTSTACK_SIMD {

// A step is the columns of one lane.
inline constexpr int kSteps = kBlockColumns / kLaneColumns;

inline Ints splat_word(const void* address) { return Ints{} + load<std::int32_t>(address); }

// Adjacent vectors of outputs, in one block of columns.
template <DataType Element>
struct BlockView {
  using Block = WeightBlock<Element>;
  static constexpr int kParts = Block::kParts;
  static constexpr int kPartSteps = kSteps / kParts;

  // Each lane has the levels of its output's four columns.
  [[gnu::always_inline]] Ints levels(int step, int vector) const {
    const Ints bytes = load<Ints>(block_of(vector).codes[step * Block::kBits / 8][row_of(vector)]);
    if constexpr (Element == DataType::kInt8) return bytes;
    const Ints codes = (bytes >> (step % 2 * 4)) & 0x0F0F0F0F;
    return Element == DataType::kInt4 ? codes : look_up(table, codes);
  }

  // The levels less their offset, for the sets that multiply signed bytes.
  [[gnu::always_inline]] Ints integers(int step, int vector) const {
    using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Ints))));
    constexpr auto kOffset = static_cast<std::uint8_t>(level_offset(Element));
    return __builtin_bit_cast(Ints, __builtin_bit_cast(Bytes, levels(step, vector)) - kOffset);
  }

  [[gnu::always_inline]] Floats scales(int part, int vector) const {
    const auto* stored = block_of(vector).scales[part] + row_of(vector);
    // FP4's integers are twice its values.
    if constexpr (Element == DataType::kMxfp4) return from_bits(widen_bytes(stored) << 23) * 0.5F;
    if constexpr (Element == DataType::kNvfp4) return widen_float8(stored) * 128.0F;
    return widen_float16(stored);
  }

  const Block& block_of(int vector) const { return block[vector / kPanelVectors * panel_stride]; }
  int row_of(int vector) const { return first_row + vector % kPanelVectors * kLanes; }

  const Block* block;
  std::ptrdiff_t panel_stride;
  int first_row;  // of the panel; 0 if the vectors fill it
  Ints table;
};

// A kernel's copy of a view, in the form that its instructions take.
template <DataType Element, int Vectors>
struct Unpacked {
  static constexpr int kParts = WeightBlock<Element>::kParts;

  template <class WeightsOf, class ScalesOf>
  [[gnu::always_inline]] Unpacked(const WeightsOf& weights_of, const ScalesOf& scales_of) {
#pragma GCC unroll 32
    for (int i = 0; i < kSteps * Vectors; ++i) {
      weights[i % kSteps][i / kSteps] = weights_of(i % kSteps, i / kSteps);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kParts * Vectors; ++i) {
      scales[i / Vectors][i % Vectors] = scales_of(i / Vectors, i % Vectors);
    }
  }

  [[gnu::always_inline]] Floats plus_scaled(Ints dots, int part, int vector,
                                            const ActivationBlock& x, Floats sum) const {
    return fma(to_floats(dots), scales[part][vector] * x.scale, sum);
  }

  [[gnu::always_inline]] void add_scaled(Ints dots, int part, int vector, const ActivationBlock& x,
                                         Floats* row_sums) const {
    row_sums[vector] = plus_scaled(dots, part, vector, x, row_sums[vector]);
  }

  // Where the weights would crowd the registers, each tile loads them, and nothing is spilled.
  [[gnu::always_inline]] void begin_tile() {
    if constexpr (2 * kSteps * Vectors > kRegisters) asm("" : "+m"(*this));
  }

  Ints weights[kSteps][Vectors];
  Floats scales[kParts][Vectors];
};

// Calls weights.add_tile<Rows>() for whole tiles, and smaller ones for the rows that are left.
template <int Rows, int Vectors, class Weights>
[[gnu::always_inline]] inline void add_tiles(Weights& weights, const ActivationBlock* x,
                                             int num_rows, Floats* sums) {
  for (; num_rows >= Rows; num_rows -= Rows, x += Rows, sums += Rows * Vectors) {
    if (Rows == 6 && num_rows / 2 == 4) break;  // two fours leave fewer lone rows
    weights.begin_tile();
    weights.template add_tile<Rows>(x, sums);
  }
  if constexpr (Rows > 1) add_tiles<(Rows > 4 ? 4 : 1), Vectors>(weights, x, num_rows, sums);
}

// Spreads the fetching of product.upcoming evenly over the product, whose arithmetic hides it.
class UpcomingFetcher {
 public:
  // Each advance() stands for one block of that many vectors, from `panel` on.
  UpcomingFetcher(const IntegerProduct& product, int panel, int vectors)
      : piece_(product.upcoming + product.num_upcoming * panel / product.num_panels),
        earned_(product.num_upcoming * vectors),
        price_(product.num_panels * kPanelVectors * product.num_blocks) {}

  [[gnu::always_inline]] void advance() {
    for (credit_ += earned_; credit_ >= price_; credit_ -= price_, ++piece_) {
#pragma GCC unroll 8
      for (int offset = 0; offset < kUpcomingBytes; offset += kCacheLine) {
        // To the second level only. NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(*piece_ + offset), 0, 2);
      }
    }
  }

 private:
  const std::uintptr_t* piece_;
  int earned_;
  int price_;
  int credit_ = 0;
};

// Multiplies runs of `run` panels, from `panel` on, and returns the first panel left. A run's
// panels advance side by side. Kernel(view).add(x, num_rows, sums) adds the products of one block
// to `sums`, which is [num_rows, Kernel::kVectors].
template <DataType Element, class Kernel>
[[gnu::noinline]] int multiply_runs(const IntegerProduct& product, int panel, int run) {
  using Block = WeightBlock<Element>;
  constexpr int kVectors = Kernel::kVectors;
  constexpr int kPrefetchBytes = 7168;  // about what one core can have in flight
  const std::ptrdiff_t num_blocks = product.num_blocks;
  const int num_rows = product.num_rows;
  const int run_vectors = run * kPanelVectors;
  const Ints table = splat_table(product.levels);
  // Each panel is prefetched some blocks ahead, which at its end turns to the next run.
  const int ahead = kPrefetchBytes / (run * static_cast<int>(sizeof(Block)));
  const std::ptrdiff_t turn = num_blocks - ahead % product.num_blocks;
  const std::size_t panel_bytes = num_blocks * sizeof(Block);
  const std::size_t distance =
      ahead / product.num_blocks * run * panel_bytes + (num_blocks - turn) * sizeof(Block);

  constexpr int kMostVectors = kVectors > 2 * kPanelVectors ? kVectors : 2 * kPanelVectors;
  static_assert(kStreamedPanels * kMaxStreamedRows <= 2 * kMaxProductRows);
  Floats sums[kMostVectors * kMaxProductRows];  // [group of vectors, row, vector]
  UpcomingFetcher upcoming(product, panel, kVectors);
  for (; panel + run <= product.num_panels; panel += run) {
    const Block* block = static_cast<const Block*>(product.panels) + panel * num_blocks;
    const ActivationBlock* x = product.x;
    std::uintptr_t next = reinterpret_cast<std::uintptr_t>(block) + distance;
    for (int i = 0; i < num_rows * run_vectors; ++i) {
      sums[i] = Floats{};
      asm("");  // or this becomes a call, which spills the registers
    }
    for (int b = 0; b < num_blocks; ++b, ++block, x += num_rows, next += sizeof(Block)) {
      if (b == turn) next += (run - 1) * panel_bytes;
      for (unsigned v = 0; v < static_cast<unsigned>(run_vectors); v += kVectors) {
        // Each group prefetches its own panels: one burst for the whole run would stall.
        for (int i = 0; i < kVectors && v % kPanelVectors == 0; i += kPanelVectors) {
#pragma GCC unroll 9
          for (std::size_t offset = 0; offset < sizeof(Block); offset += kCacheLine) {
            prefetch(next + (v + i) / kPanelVectors * panel_bytes + offset);
          }
        }
        const auto row =
            static_cast<int>(kVectors < kPanelVectors ? v % kPanelVectors * kLanes : 0);
        Kernel weights({block + v / kPanelVectors * num_blocks, num_blocks, row, table});
        weights.add(x, num_rows, sums + v * num_rows);
        upcoming.advance();
      }
    }
    const Floats* sum = sums;
    for (int first = 0; first < run_vectors; first += kVectors) {
      float* y = product.y + panel * kPanelRows + first * kLanes;
      for (int r = 0; r < num_rows; ++r, y += product.y_stride) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) store(y + v * kLanes, *sum++);
      }
    }
  }
  return panel;
}

// Covers what it can of the panels from `panel` on, in runs of up to `longest`.
template <DataType Element, class Kernel>
int multiply_panels(const IntegerProduct& product, int panel, int longest) {
  constexpr int kShortest = (Kernel::kVectors - 1) / kPanelVectors + 1;
  while (panel + kShortest <= product.num_panels) {
    const int left = product.num_panels - panel;
    const int run = (left < longest ? left : longest) / kShortest * kShortest;
    panel = multiply_runs<Element, Kernel>(product, panel, run > 0 ? run : kShortest);
  }
  return panel;
}

// Kernel<Element, Vectors, Rows> has tiles of that shape. So few rows that they fill none take one
// vector at a time, of `Streams` panels side by side.
template <template <DataType, int, int> class Kernel, int Streams>
void multiply_blocks(const IntegerProduct& product) {
  visit_block_type(product.element, [&]<DataType Element> {
    constexpr int kTiledRows = 4;
    const bool is_streamed = product.num_rows <= kMaxStreamedRows;
    const int streams = is_streamed ? Streams : 1;
    int panel = 0;
    // Where a vector is a whole cache line, loads of x bound the narrow tile. The wide one keeps
    // its weights in memory, which only many rows repay.
    if constexpr (sizeof(Ints) == kCacheLine) {
      if (!is_streamed) panel = multiply_panels<Element, Kernel<Element, 4, 6>>(product, panel, 1);
    }
    if (product.num_rows >= kTiledRows) {
      panel = multiply_panels<Element, Kernel<Element, 2, kTiledRows>>(product, panel, streams);
    }
    multiply_panels<Element, Kernel<Element, 1, 1>>(product, panel, streams);
  });
}

}  // namespace trtstack::cpu::TRTSTACK_SIMD
