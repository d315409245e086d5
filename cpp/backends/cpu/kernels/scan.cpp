// The recurrence of ScanOp. A tile stays in the first-level cache through a run of tokens, and one
// pass over it updates it, reads it for this token's query, and reads it for the next token's key.
// Each lane is a column, so every set gives the same bits.
#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::TRTSTACK_SIMD {
namespace {

constexpr int kTokensAhead = 4;
constexpr int kStateBytesAhead = 2048;

std::uintptr_t address_of(const float* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// What the first token recalls. This is the pass that waits for memory.
template <int Vectors>
[[gnu::always_inline]] inline void recall(const float* state, const float* k, int size,
                                          Floats (&sums)[Vectors]) {
  for (int i = 0; i < size; ++i, state += Vectors * kLanes) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      if (v % kPanelVectors == 0) prefetch(address_of(state + v * kLanes) + kStateBytesAhead);
      sums[v] = fma(load(state + v * kLanes), splat(k[i]), sums[v]);
    }
  }
}

// With LooksAhead, `recalled` becomes what the next token recalls.
template <int Vectors, bool LooksAhead>
[[gnu::always_inline]] inline void take_token(const ScanTile& tile, std::ptrdiff_t token,
                                              Floats (&recalled)[Vectors]) {
  const std::ptrdiff_t size = tile.key_size;
  const float* q = tile.queries_and_keys + 2 * size * token;
  const float* values = tile.values + token * tile.value_stride;
  float* output = tile.output + token * tile.output_stride;
  const Floats decay = splat(tile.rates[token].decay);
  Floats updates[Vectors];
  Floats sums[Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    const Floats value = load(values + v * kLanes);
    updates[v] = tile.rates[token].strength * (value - decay * recalled[v]);
    sums[v] = tile.skip * value;
    recalled[v] = Floats{};
    prefetch(address_of(values + v * kLanes) + sizeof(float) * kTokensAhead * tile.value_stride);
    prefetch(address_of(output + v * kLanes) + sizeof(float) * kTokensAhead * tile.output_stride);
  }
  const float* source = token == 0 ? tile.source : tile.state;
  float* state = tile.state;
  for (int i = 0; i < size; ++i, source += Vectors * kLanes, state += Vectors * kLanes) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Floats next = fma(updates[v], splat(q[size + i]), decay * load(source + v * kLanes));
      store(state + v * kLanes, next);
      sums[v] = fma(next, splat(q[i]), sums[v]);
      if constexpr (LooksAhead) recalled[v] = fma(next, splat(q[3 * size + i]), recalled[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) store(output + v * kLanes, sums[v]);
}

template <int Vectors>
void scan_columns(const ScanTile tile) {
  Floats recalled[Vectors] = {};
  int token = 0;
  if (tile.recalls) {
    recall(tile.source, tile.queries_and_keys + tile.key_size, tile.key_size, recalled);
    for (; token + 1 < tile.num_tokens; ++token) take_token<Vectors, true>(tile, token, recalled);
  }
  for (; token < tile.num_tokens; ++token) take_token<Vectors, false>(tile, token, recalled);
}

}  // namespace

void scan(const ScanTile& tile) {
  constexpr int kVectors = kScanColumns / kLanes;
  tile.num_columns == kScanColumns ? scan_columns<kVectors>(tile)
                                   : scan_columns<kVectors / 2>(tile);
}

}  // namespace trtstack::cpu::TRTSTACK_SIMD
