// Instructions that a warp runs together. Each lane brings a struct of inputs and outputs.
#include <cuda_fp16.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "cuda/emulator/fragment_layouts.h"
#include "cuda/emulator/simt.h"

namespace trtstack::emulator {
namespace {

using Halves = std::array<std::uint16_t, 8>;  // four registers

const FragmentLayouts kLayouts = tabulate_fragment_layouts();

const std::array<float, 1 << 16> kHalfValues = [] {
  std::array<float, 1 << 16> values{};
  for (std::size_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = __half2float(__half_raw{static_cast<std::uint16_t>(bits)});
  }
  return values;
}();

// For the .aligned instructions, which need every lane.
template <typename Operand>
std::array<Operand*, kLanes> whole_warp(const LaneOperands& operands) {
  if (std::ranges::count(operands, nullptr) > 0) {
    trap("a matrix instruction needs all 32 lanes, and some have exited");
  }
  return std::bit_cast<std::array<Operand*, kLanes>>(operands);
}

struct Exchange {
  std::uint64_t value = 0;
  std::uint64_t argument = 0;
  std::uint64_t result = 0;
};

void run_shuffle(const LaneOperands& operands) {
  const auto lanes = std::bit_cast<std::array<Exchange*, kLanes>>(operands);
  for (Exchange* lane : lanes) {
    if (lane == nullptr) continue;
    const Exchange* source = lanes[lane->argument];
    lane->result = source != nullptr ? source->value : ~std::uint64_t{0};
  }
}

void run_match(const LaneOperands& operands) {
  const auto lanes = std::bit_cast<std::array<Exchange*, kLanes>>(operands);
  const Exchange* previous = nullptr;
  for (Exchange* lane : lanes) {
    if (lane == nullptr) continue;
    if (previous != nullptr && previous->argument == lane->argument) {
      lane->result = previous->result;
      continue;
    }
    for (int other = 0; other < kLanes; ++other) {
      if (lanes[other] != nullptr && lanes[other]->value == lane->argument) {
        lane->result |= 1U << other;
      }
    }
    previous = lane;
  }
}

struct MatrixLoad {
  const void* row = nullptr;  // null in a lane whose address is not used
  Halves result{};
};

template <bool kTransposed>
void run_matrix_load(const LaneOperands& operands) {
  const auto lanes = whole_warp<MatrixLoad>(operands);
  std::array<std::uint16_t, kLanes * 8> elements{};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lanes[lane]->row != nullptr) std::memcpy(&elements[lane * 8], lanes[lane]->row, 16);
  }
  const Fragment<8>& layout = kTransposed ? kLayouts.transposed : kLayouts.plain;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) lanes[lane]->result[i] = elements[layout[lane][i]];
  }
}

// Turns what a plain ldmatrix gives into what a transposed one would have.
void run_transpose(const LaneOperands& operands) {
  const auto lanes = whole_warp<std::array<std::uint16_t, 2>>(operands);
  std::array<std::uint16_t, 64> elements{};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 2; ++i) elements[kLayouts.plain[lane][i]] = (*lanes[lane])[i];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 2; ++i) (*lanes[lane])[i] = elements[kLayouts.transposed[lane][i]];
  }
}

struct Mma {
  Halves a;
  std::array<std::uint16_t, 4> b;
  Accumulators sum;
};

template <bool kBFloat16>
void run_mma(const LaneOperands& operands) {
  const auto widen = [](std::uint32_t bits) {
    return kBFloat16 ? std::bit_cast<float>(bits << 16U) : kHalfValues[bits];
  };
  const auto lanes = whole_warp<Mma>(operands);
  std::array<float, 16 * 16> a;
  std::array<float, 8 * 16> b;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) a[kLayouts.a[lane][i]] = widen(lanes[lane]->a[i]);
    for (int i = 0; i < 4; ++i) b[kLayouts.b[lane][i]] = widen(lanes[lane]->b[i]);
  }
  using Column [[gnu::vector_size(16 * sizeof(float))]] = float;
  std::array<float, 16 * 8> product;
  for (int n = 0; n < 8; ++n) {
    Column sum{};
    for (int k = 0; k < 16; ++k) {
      Column column;
      std::memcpy(&column, &a[16 * k], sizeof(column));
      sum += column * b[n + 8 * k];
    }
    std::memcpy(&product[16 * n], &sum, sizeof(sum));
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) lanes[lane]->sum[i] += product[kLayouts.c[lane][i]];
  }
}

}  // namespace

void warp_barrier(unsigned mask) {
  converge(mask, [](const LaneOperands& /*operands*/) {}, &mask);
}

std::uint64_t shuffle(unsigned mask, std::uint64_t value, int source_lane) {
  Exchange exchange{.value = value, .argument = static_cast<std::uint64_t>(source_lane % kLanes)};
  converge(mask, run_shuffle, &exchange);
  return exchange.result;
}

unsigned match(unsigned mask, std::uint64_t value, std::uint64_t wanted) {
  Exchange exchange{.value = value, .argument = wanted};
  converge(mask, run_match, &exchange);
  return static_cast<unsigned>(exchange.result);
}

Registers load_matrices(const void* row, int count, bool transposed) {
  MatrixLoad load;
  if (lane_index() < 8 * count) {
    check_shared_access(row, 16, Access::kRead);
    load.row = row;
  }
  converge(kAllLanes, transposed ? run_matrix_load<true> : run_matrix_load<false>, &load);
  return std::bit_cast<Registers>(load.result);
}

std::uint32_t transpose_matrix(std::uint32_t fragment) {
  auto pair = std::bit_cast<std::array<std::uint16_t, 2>>(fragment);
  converge(kAllLanes, run_transpose, &pair);
  return std::bit_cast<std::uint32_t>(pair);
}

Accumulators multiply_accumulate(Accumulators sum, Registers a, std::uint32_t b0, std::uint32_t b1,
                                 bool bfloat16) {
  Mma mma{std::bit_cast<Halves>(a), std::bit_cast<decltype(Mma::b)>(std::array{b0, b1}), sum};
  converge(kAllLanes, bfloat16 ? run_mma<true> : run_mma<false>, &mma);
  return mma.sum;
}

}  // namespace trtstack::emulator
