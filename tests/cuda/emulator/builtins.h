// What nvcc gives a .cu file, for the host compiler. It comes first in each emulated one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#include "cuda/emulator/simt.h"

// For code whose accesses need no check, or have just had one.
#define TRTSTACK_UNCHECKED __attribute__((no_sanitize("thread")))

#define __launch_bounds__(...)
#undef __shared__
#define __shared__ static_assert(false, "use shared_memory<T>()");
#define cudaLaunchKernelEx ::trtstack::emulator::launch_with_arguments

// Constant for as long as any one thread can tell.
extern const uint3 threadIdx asm("trtstack_thread_index");
extern const uint3 blockIdx asm("trtstack_block_index");
extern const dim3 blockDim asm("trtstack_block_shape");
extern const dim3 gridDim asm("trtstack_grid_shape");

namespace trtstack::emulator {

template <typename... Parameters>
struct KernelCall {
  static void run(const void* self) {
    const auto& call = *static_cast<const KernelCall*>(self);
    std::apply(call.kernel, call.arguments);
  }

  void (*kernel)(Parameters...);
  std::tuple<Parameters...> arguments;
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch_with_arguments(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                                  Arguments&&... arguments) {
  using Call = KernelCall<Parameters...>;
  static_assert(sizeof(Call) <= kMaxCallBytes, "a kernel's parameters are too large");
  const Call call{kernel, {std::forward<Arguments>(arguments)...}};
  return launch(*config, reinterpret_cast<const void*>(kernel), Call::run, &call, sizeof(call));
}

template <typename T>
T shuffle_value(unsigned mask, T value, int source_lane) {
  static_assert(sizeof(T) <= sizeof(std::uint64_t));
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shuffle(mask, bits, source_lane);
  std::memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

// A source outside the lane's group of `width` leaves it its own value.
template <typename T>
T shuffle_in_group(unsigned mask, T value, int source_lane, int width) {
  const int lane = lane_index();
  const bool inside = source_lane >= 0 && source_lane / width == lane / width;
  return shuffle_value(mask, value, inside ? source_lane : lane);
}

template <typename T, typename Update>
TRTSTACK_UNCHECKED T atomic_update(T* address, Update update) {
  check_access(address, sizeof(T), Access::kAtomic);
  const T old = *address;
  *address = update(old);
  return old;
}

template <typename T>
TRTSTACK_UNCHECKED T load_global(const T* address) {
  check_global_access(address, sizeof(T), Access::kRead);
  return *address;
}

template <typename T>
using Same = std::type_identity_t<T>;

}  // namespace trtstack::emulator

// Barriers and fences. One thread runs at a time, so memory is always in order.

inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return trtstack::emulator::block_barrier(line, vote != 0).in_favour;
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) > 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote == 0, line) == 0;
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_count(0, line); }
inline void __syncwarp(unsigned mask = trtstack::emulator::kAllLanes) {
  trtstack::emulator::warp_barrier(mask);
}
inline void __threadfence() {}
[[noreturn]] inline void __trap() { trtstack::emulator::trap("__trap() was called"); }

// Shuffles and votes.

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int group = trtstack::emulator::lane_index() & -width;
  return trtstack::emulator::shuffle_value(mask, value, group + (source & (width - 1)));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = trtstack::emulator::lane_index();
  const bool in_later_group = (lane ^ bits) > (lane | (width - 1));
  return trtstack::emulator::shuffle_value(mask, value, in_later_group ? lane : lane ^ bits);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int source = trtstack::emulator::lane_index() - distance;
  return trtstack::emulator::shuffle_in_group(mask, value, source, width);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int source = trtstack::emulator::lane_index() + distance;
  return trtstack::emulator::shuffle_in_group(mask, value, source, width);
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return trtstack::emulator::match(mask, vote != 0, 1);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0) == 0; }

// Atomics, and loads and stores with a cache hint.

template <typename T>
T atomicAdd(T* address, trtstack::emulator::Same<T> value) {
  return trtstack::emulator::atomic_update(address, [value](T old) { return old + value; });
}
template <typename T>
T atomicMax(T* address, trtstack::emulator::Same<T> value) {
  return trtstack::emulator::atomic_update(address,
                                           [value](T old) { return old > value ? old : value; });
}
template <typename T>
T atomicOr(T* address, trtstack::emulator::Same<T> value) {
  return trtstack::emulator::atomic_update(address, [value](T old) { return old | value; });
}
template <typename T>
T atomicExch(T* address, trtstack::emulator::Same<T> value) {
  return trtstack::emulator::atomic_update(address, [value](T /*old*/) { return value; });
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
  return trtstack::emulator::atomic_update(
      address, [last](unsigned old) { return old >= last ? 0 : old + 1; });
}
template <typename T>
T __ldg(const T* address) {
  return trtstack::emulator::load_global(address);
}
template <typename T>
T __ldcg(const T* address) {
  return trtstack::emulator::load_global(address);
}
template <typename T>
void __stcg(T* address, T value) {
  *address = value;
}

// Arithmetic that the host's headers lack.

template <typename A, typename B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
std::common_type_t<A, B> min(A a, B b) {
  using T = std::common_type_t<A, B>;
  if constexpr (std::is_floating_point_v<T>) return std::fmin(T(a), T(b));
  return T(a) < T(b) ? T(a) : T(b);
}
template <typename A, typename B>
  requires std::is_arithmetic_v<A> && std::is_arithmetic_v<B>
std::common_type_t<A, B> max(A a, B b) {
  using T = std::common_type_t<A, B>;
  if constexpr (std::is_floating_point_v<T>) return std::fmax(T(a), T(b));
  return T(a) > T(b) ? T(a) : T(b);
}

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(static_cast<int>(x)); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const std::uint64_t bytes = std::uint64_t{high} << 32U | low;
  const auto pick = [&](int i) {
    return static_cast<unsigned>(bytes >> (8 * (selector >> (4 * i) & 7)) & 0xFF) << (8 * i);
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(std::sin(M_PI * x));
  *cosine = static_cast<float>(std::cos(M_PI * x));
}
// The C library declares these names for itself.
#define rsqrtf(x) (1 / sqrtf(x))
#define __expf expf
#define __logf logf
#define __log2f log2f

// A double holds the exact product, so these round once.
inline __half __hfma(__half a, __half b, __half c) {
  return __double2half(double{__half2float(a)} * __half2float(b) + __half2float(c));
}
inline __nv_bfloat16 __hfma(__nv_bfloat16 a, __nv_bfloat16 b, __nv_bfloat16 c) {
  return __double2bfloat16(double{__bfloat162float(a)} * __bfloat162float(b) + __bfloat162float(c));
}
template <typename Pair>
Pair __hfma2(Pair a, Pair b, Pair c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
