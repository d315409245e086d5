// Element-wise kernels and reductions. Tails use masks, so every element takes the same path.
#include <immintrin.h>

#include "backends/cpu/kernels/avx2.h"

namespace trtstack::cpu::avx2 {
namespace {

constexpr int kLanes = 8;
constexpr float kInfinity = __builtin_inff();

__m256 splat(float value) { return _mm256_set1_ps(value); }

__m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// The other lanes are -infinity.
__m256 load_first(const float* x, int count) {
  const __m256i mask = first_lanes(count);
  return _mm256_blendv_ps(splat(-kInfinity), _mm256_maskload_ps(x, mask),
                          _mm256_castsi256_ps(mask));
}

// Masked stores are microcoded on AMD processors, and far slower than this.
void store_first(float* output, __m256 values, int count) {
  if (count >= kLanes) return _mm256_storeu_ps(output, values);
  for (int i = 0; i < count; ++i) output[i] = values[i];
}

// Folds all lanes into each lane.
template <class Combine>
__m256 fold(__m256 x, Combine combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0b01001110));
  return combine(x, _mm256_permute_ps(x, 0b10110001));
}

// For x up to 88, within 3 units in the last place. Zero below -87, and NaN for NaN.
__m256 exp(__m256 x) {
  // x = n ln 2 + r. Adding this constant rounds n and leaves its biased exponent in the low bits.
  const __m256 rounder = splat(0x1.8p23F + 127);
  const __m256 biased = _mm256_fmadd_ps(x, splat(1.44269504F), rounder);
  const __m256 n = biased - rounder;
  __m256 r = _mm256_fnmadd_ps(n, splat(0.693359375F), x);
  r = _mm256_fnmadd_ps(n, splat(-2.12194440e-4F), r);
  __m256 series = _mm256_fmadd_ps(splat(1.0F / 720), r, splat(1.0F / 120));
  series = _mm256_fmadd_ps(series, r, splat(1.0F / 24));
  series = _mm256_fmadd_ps(series, r, splat(1.0F / 6));
  series = _mm256_fmadd_ps(series, r, splat(0.5F));
  series = _mm256_fmadd_ps(series, r, splat(1));
  series = _mm256_fmadd_ps(series, r, splat(1));
  const __m256 power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(biased), 23));
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(-87), _CMP_LT_OQ), series * power);
}

__m256 times_sigmoid(__m256 x, __m256 argument) {
  return x / (splat(1) + exp(_mm256_min_ps(splat(88), -argument)));
}

// Uses formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is under 1.5e-7.
__m256 gelu(__m256 x) {
  const __m256 z = _mm256_andnot_ps(splat(-0.0F), x) * splat(0.70710678F);
  const __m256 t = splat(1) / _mm256_fmadd_ps(z, splat(0.3275911F), splat(1));
  __m256 series = _mm256_fmadd_ps(splat(1.061405429F), t, splat(-1.453152027F));
  series = _mm256_fmadd_ps(series, t, splat(1.421413741F));
  series = _mm256_fmadd_ps(series, t, splat(-0.284496736F));
  series = _mm256_fmadd_ps(series, t, splat(0.254829592F));
  const __m256 tail = splat(0.5F) * t * series * exp(-z * z);
  return x * _mm256_blendv_ps(splat(1) - tail, tail, x);
}

__m256 apply(Activation activation, __m256 x) {
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return times_sigmoid(
          x, x * _mm256_fmadd_ps(x * x, splat(1.59576912F * 0.044715F), splat(1.59576912F)));
    case Activation::kGelu:
      return gelu(x);
    case Activation::kRelu:
      return _mm256_max_ps(splat(0), x);
    case Activation::kIdentity:
      break;
  }
  return x;
}

// Eight outputs from sixteen alternating gates and values.
__m256 apply_gated(Activation activation, const float* y) {
  const __m256 first = _mm256_loadu_ps(y);
  const __m256 second = _mm256_loadu_ps(y + kLanes);
  const __m256 shuffled = apply(activation, _mm256_shuffle_ps(first, second, 0b10001000)) *
                          _mm256_shuffle_ps(first, second, 0b11011101);
  return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(shuffled), 0b11011000));
}

// Compares magnitudes as integers, among which NaN is the largest.
__m256 larger_magnitude(__m256 a, __m256 b) {
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
}

void quantize_block(const float* x, ActivationBlock& block) {
  constexpr int kVectors = kBlockColumns / kLanes;
  __m256 largest = _mm256_setzero_ps();
  for (int v = 0; v < kVectors; ++v) {
    const __m256 magnitude = _mm256_andnot_ps(splat(-0.0F), _mm256_loadu_ps(x + v * kLanes));
    largest = larger_magnitude(largest, magnitude);
  }
  largest = fold(largest, larger_magnitude);
  __m256 inverse = splat(127) / largest;
  inverse = _mm256_and_ps(inverse, _mm256_cmp_ps(inverse, splat(kInfinity), _CMP_LT_OQ));

  __m256i rounded[kVectors];
  __m256 sum = _mm256_setzero_ps();
  for (int v = 0; v < kVectors; ++v) {
    rounded[v] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + v * kLanes) * inverse);
    sum += _mm256_cvtepi32_ps(rounded[v]);
  }
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                           _mm256_packs_epi32(rounded[2], rounded[3]));
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(block.values),
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  block.scale = largest[0] / 127;
  sum = fold(sum, [](__m256 a, __m256 b) { return a + b; }) * splat(-8);
  block.nibble_correction = static_cast<std::uint16_t>(_mm_cvtss_si32(_mm256_castps256_ps128(sum)));
}

}  // namespace

void quantize(const float* x, int num_blocks, ActivationBlock* blocks) {
  for (int b = 0; b < num_blocks; ++b) quantize_block(x + b * kBlockColumns, blocks[b]);
}

void activate(Activation activation, bool gated, const float* y, int count, float* output) {
  for (int i = 0; i < count; i += kLanes) {
    const __m256 values =
        gated ? apply_gated(activation, y + 2 * i) : apply(activation, _mm256_loadu_ps(y + i));
    store_first(output + i, values, count - i);
  }
}

void soft_cap(float* x, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const __m256 values = load_first(x + i, count - i);
    const __m256 sign = _mm256_and_ps(values, splat(-0.0F));
    const __m256 e = exp(_mm256_xor_ps(values, sign) * splat(-2 / cap));
    store_first(x + i, _mm256_or_ps(splat(cap) * (splat(1) - e) / (splat(1) + e), sign), count - i);
  }
}

float maximum(const float* x, int count) {
  __m256 largest = splat(-kInfinity);
  __m256 any_nan = _mm256_setzero_ps();
  const auto take = [&](__m256 values) {
    largest = _mm256_max_ps(largest, values);
    any_nan = _mm256_or_ps(any_nan, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) take(_mm256_loadu_ps(x + i));
  if (i < count) take(load_first(x + i, count - i));
  if (_mm256_movemask_ps(any_nan) != 0) return __builtin_nanf("");
  return fold(largest, [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); })[0];
}

float exponentiate(const float* x, int count, float shift, float* output) {
  // Summing in runs keeps the rounding error small over a whole vocabulary.
  constexpr int kRun = 64 * kLanes;
  __m256 total = _mm256_setzero_ps();
  int i = 0;
  while (i + kLanes <= count) {
    __m256 sum = _mm256_setzero_ps();
    for (const int end = count - i < kRun ? count : i + kRun; i + kLanes <= end; i += kLanes) {
      const __m256 values = exp(_mm256_loadu_ps(x + i) - splat(shift));
      _mm256_storeu_ps(output + i, values);
      sum += values;
    }
    total += sum;
  }
  if (i < count) {
    const __m256 values = exp(load_first(x + i, count - i) - splat(shift));
    store_first(output + i, values, count - i);
    total += values;
  }
  return fold(total, [](__m256 a, __m256 b) { return a + b; })[0];
}

}  // namespace trtstack::cpu::avx2
