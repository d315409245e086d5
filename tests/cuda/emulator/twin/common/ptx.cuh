// The emulator's twin of plugins/common/ptx.cuh, which documents these functions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "cuda/emulator/simt.h"

namespace trtstack::cuda {

template <typename T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory_base());
}

using emulator::wait_for_previous_kernel;

inline void allow_next_kernel() {}

inline void cp_async_16(void* shared, const void* global, bool valid = true) {
  emulator::start_async_copy(shared, global, 16, valid);
}

inline void cp_async_commit() { emulator::commit_async_copies(); }

template <int kPending>
void cp_async_wait() {
  emulator::wait_for_async_copies(kPending);
}

template <int kCount>
__forceinline__ void ldmatrix(std::uint32_t (&out)[kCount], const void* row, bool transposed) {
  const emulator::Registers registers = emulator::load_matrices(row, kCount, transposed);
  for (int i = 0; i < kCount; ++i) out[i] = registers[i];
}

inline void ldmatrix_x2(std::uint32_t (&out)[2], const void* row) { ldmatrix(out, row, false); }
inline void ldmatrix_x4(std::uint32_t (&out)[4], const void* row) { ldmatrix(out, row, false); }

inline void ldmatrix_x2_trans(std::uint32_t (&out)[2], const void* row) {
  ldmatrix(out, row, true);
}

inline void ldmatrix_x4_trans(std::uint32_t (&out)[4], const void* row) {
  ldmatrix(out, row, true);
}

inline std::uint32_t movmatrix(std::uint32_t fragment) {
  return emulator::transpose_matrix(fragment);
}

template <typename T>
TRTSTACK_UNCHECKED void mma_m16n8k16(float (&sum)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                                     std::uint32_t b1) {
  const emulator::Accumulators result =
      emulator::multiply_accumulate({sum[0], sum[1], sum[2], sum[3]}, {a[0], a[1], a[2], a[3]}, b0,
                                    b1, std::is_same_v<T, __nv_bfloat16>);
  __builtin_memcpy(sum, &result, sizeof(sum));
}

template <int kTable>
std::uint32_t lop3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t out = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    if (kTable >> row & 1) out |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return out;
}

inline std::uint32_t prmt(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  std::uint32_t out = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if ((selector >> (4 * i) & 8) == 0) continue;
    const std::uint32_t byte = 0xFFU << (8 * i);
    out = (out >> (8 * i) & 0x80) != 0 ? out | byte : out & ~byte;
  }
  return out;
}

inline uint4 load_streaming(const void* global) { return __ldg(static_cast<const uint4*>(global)); }

template <typename T>
T* opaque(T* pointer) {
  return pointer;
}

inline float fast_exp2(float x) {
  const float out = std::exp2(x);
  return out < std::numeric_limits<float>::min() ? 0 : out;
}

}  // namespace trtstack::cuda
