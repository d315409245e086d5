// How an adapter lies in a device's pool. Offsets count bytes from the adapter's start, where there
// is one for each operation of the plan: that of its matrices' PackedPatches, or 0.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trtstack {

// Where an adapter starts in the pool, in units of kAdapterAlignment.
using AdapterPlace = std::int32_t;
inline constexpr AdapterPlace kNoAdapter = -1;
inline constexpr std::int64_t kAdapterAlignment = 256;

inline constexpr int kAdapterOutputTile = 32;
inline constexpr int kAdapterRankTile = 16;

// Row i of its B serves output first_output + i * step + parity.
struct PackedPart {
  std::int64_t b;             // [(end_output - first_output) / step, num_ranks]
  std::int32_t first_output;  // these two are multiples of kAdapterOutputTile
  std::int32_t end_output;
  std::int32_t step;  // 2 for a gate or an up, whose rows alternate
  std::int32_t parity;
  std::int32_t first_rank;  // among the patch's
  std::int32_t num_ranks;
};

// What an adapter does to one matrix: y = gains * (W x + B (scale * A x)) + bias
struct PackedPatch {
  std::int64_t a;           // [num_ranks, inputs]: that of each part in turn
  std::int64_t parts;       // PackedPart [num_parts]
  std::int64_t gains;       // float32 [outputs, in whole tiles], or 0
  std::int32_t num_parts;   // 0 for a matrix that it leaves alone
  std::int32_t num_ranks;   // a multiple of kAdapterRankTile
  float scale;              // A and B were each scaled to about 1, which suits float16
  std::int32_t is_float32;  // or else they have 16 bits
};

}  // namespace trtstack
