// The vector layer. A file that includes this is compiled once for each instruction set, with that
// set's flags, into that set's namespace.
//
// Such a file uses no inline function or template that other files use too, the standard library's
// included: the linker might keep the copy that needs the newest processor.
//
// Each simd_*.h defines the same names. Arithmetic and comparisons are the compiler's operators.
//   Floats, Ints              vectors of kLanes 32-bit numbers
//   kRegisters                how many such vectors the processor holds
//   splat, fma, larger        larger(a, b) is either one if one is NaN
//   swap_lanes<N>             lane i and lane i ^ N change places
//   evens, odds               every other lane of two vectors
//   load_first, store_first   some lanes only; the others load as -infinity
//   widen_float16, ...        kLanes narrow numbers from memory; float8 comes out divided by 256
//   widen_bytes               kLanes unsigned bytes from memory, as Ints
//   splat_table, look_up      each byte, which is below 16, picks one of a table's 16 bytes
//   round_to_ints             to nearest, ties to even
//   store_int8                lanes that fit in a byte each
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/kernel_set.h"

#if defined(TRTSTACK_SIMD_avx2)
#include "backends/cpu/kernels/simd_avx2.h"
#elif defined(TRTSTACK_SIMD_avx512)
#include "backends/cpu/kernels/simd_avx512.h"
#elif defined(TRTSTACK_SIMD_neon)
#include "backends/cpu/kernels/simd_neon.h"
#endif

namespace trtstack::cpu::TRTSTACK_SIMD {

inline constexpr int kCacheLine = 64;
inline constexpr int kPanelVectors = kPanelRows / kLanes;

template <class Vector = Floats>
Vector load(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof(vector));
  return vector;
}

inline void store(float* address, Floats vector) {
  __builtin_memcpy(address, &vector, sizeof(vector));
}

inline Ints bits_of(Floats x) { return __builtin_bit_cast(Ints, x); }
inline Floats from_bits(Ints x) { return __builtin_bit_cast(Floats, x); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The address is an integer because it may lie past the end of a matrix.
inline void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
}

// Rows are shared evenly among tiles, so that no count leaves a last tile with one slow row.
struct RowTiles {
  int count;
  int short_rows;
  int num_long;

  int first_row(int tile) const { return tile * short_rows + (tile < num_long ? tile : num_long); }
  int rows(int tile) const { return short_rows + (tile < num_long ? 1 : 0); }
};

template <int MaxRows>
RowTiles split_rows(int num_rows) {
  if (num_rows <= MaxRows) return {1, num_rows, 0};
  const int count = (num_rows + MaxRows - 1) / MaxRows;
  return {count, num_rows / count, num_rows % count};
}

// The members of the set's KernelSet that have files of their own.
void quantize(const Quantization& work);
void multiply_integers(const IntegerProduct& product);
void multiply_floats(const FloatProduct& product);
void multiply_lone_rows(const LoneProducts& products);
void scan(const ScanTile& tile);

}  // namespace trtstack::cpu::TRTSTACK_SIMD
