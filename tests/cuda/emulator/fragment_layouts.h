// Which lane holds which element, as NVIDIA's CuTe describes it. The kernels' authors have no say.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/emulator/simt.h"

namespace trtstack::emulator {

// [lane][value] -> index of an element. Two 16-bit values share a register, the first one low.
template <int kValues>
using Fragment = std::array<std::array<std::uint16_t, kValues>, kLanes>;

struct FragmentLayouts {
  // mma.m16n8k16
  Fragment<8> a;  // m + 16 k
  Fragment<4> b;  // n + 8 k
  Fragment<4> c;  // m + 16 n
  // ldmatrix.x4, whose first registers are ldmatrix.x2: 8 * the lane that gave the row + column
  Fragment<8> plain;
  Fragment<8> transposed;
};

FragmentLayouts tabulate_fragment_layouts();

}  // namespace trtstack::emulator
