// How tma.cuh and its twin are told what to copy.
#pragma once

#include <cstdint>

namespace trtstack::cuda {

// The widest element allows the widest box: 256 of them.
inline constexpr int kTmaElementBytes = 8;

struct ByteMatrix {
  const void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t row_bytes = 0;
  std::int64_t stride_bytes = 0;
};

// What one copy moves. It lands densely; a swizzled box is 64 or 128 bytes wide, and has bits 4 and
// up of each shared address XORed with bits 7 and up, within a row.
struct Box {
  int rows = 0;
  int bytes = 0;
  bool swizzled = false;
};

enum class Reuse : std::uint8_t { kNever, kLikely };

}  // namespace trtstack::cuda
