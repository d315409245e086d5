// Element-wise kernels and reductions. A tail is a partial vector, so every element takes the same
// path. A sum's order is set by kSumLanes, not by the set's vectors, so every set gives the same
// bits.
#include "backends/cpu/kernels/simd.h"

namespace trtstack::cpu::TRTSTACK_SIMD {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr std::int32_t kMagnitudeBits = 0x7FFFFFFF;
// A float sum keeps this many partial sums, or twice as many, in however many vectors that takes.
constexpr int kSumLanes = 16;
constexpr int kSumVectors = kSumLanes / kLanes;

Floats load_up_to(const float* x, int count) {
  return count >= kLanes ? load(x) : load_first(x, count);
}

void store_up_to(float* output, Floats values, int count) {
  count >= kLanes ? store(output, values) : store_first(output, values, count);
}

Floats magnitude(Floats x) { return from_bits(bits_of(x) & kMagnitudeBits); }
Floats add(Floats a, Floats b) { return a + b; }

// Compares magnitudes as integers, among which NaN is the largest.
Floats larger_magnitude(Floats a, Floats b) {
  const Ints first = bits_of(a);
  const Ints second = bits_of(b);
  return from_bits(first > second ? first : second);
}

// Folds all lanes into each lane.
template <Floats (*Combine)(Floats, Floats), int Distance = kLanes / 2>
Floats fold(Floats x) {
  x = Combine(x, swap_lanes<Distance>(x));
  if constexpr (Distance > 1) return fold<Combine, Distance / 2>(x);
  return x;
}

// Adds the upper half of the partial sums to the lower, until one is left.
template <int Vectors>
[[gnu::always_inline]] inline float sum_of(Floats (&sums)[Vectors]) {
#pragma GCC unroll 4
  for (int half = Vectors / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
    for (int v = 0; v < half; ++v) sums[v] += sums[half + v];
  }
  return fold<add>(sums[0])[0];
}

// For x up to 88, within 3 units in the last place. Zero below -87, and NaN for NaN.
Floats exp(Floats x) {
  // x = n ln 2 + r. Adding this constant rounds n and leaves its biased exponent in the low bits.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats biased = fma(x, splat(1.44269504F), rounder);
  const Floats n = biased - rounder;
  Floats r = fma(n, splat(-0.693359375F), x);
  r = fma(n, splat(2.12194440e-4F), r);
  Floats series = fma(splat(1.0F / 720), r, splat(1.0F / 120));
  series = fma(series, r, splat(1.0F / 24));
  series = fma(series, r, splat(1.0F / 6));
  series = fma(series, r, splat(0.5F));
  series = fma(series, r, splat(1));
  series = fma(series, r, splat(1));
  const Floats power = from_bits(bits_of(biased) << 23);
  return x < -87.0F ? Floats{} : series * power;
}

Floats times_sigmoid(Floats x, Floats argument) {
  return x / (1.0F + exp(-larger(splat(-88), argument)));
}

// Uses formula 7.1.26 of Abramowitz and Stegun for erfc, whose error is under 1.5e-7.
Floats gelu(Floats x) {
  const Floats z = magnitude(x) * 0.70710678F;
  const Floats t = 1.0F / fma(z, splat(0.3275911F), splat(1));
  Floats series = fma(splat(1.061405429F), t, splat(-1.453152027F));
  series = fma(series, t, splat(1.421413741F));
  series = fma(series, t, splat(-0.284496736F));
  series = fma(series, t, splat(0.254829592F));
  const Floats tail = 0.5F * t * series * exp(-z * z);
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

[[gnu::always_inline]] inline Floats apply(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return times_sigmoid(x, x * fma(x * x, splat(1.59576912F * 0.044715F), splat(1.59576912F)));
    case Activation::kGelu:
      return gelu(x);
    case Activation::kRelu:
      return x < 0.0F ? Floats{} : x;
    case Activation::kSquaredRelu:
      return x < 0.0F ? Floats{} : x * x;
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::kIdentity:
      break;
  }
  return x;
}

void activate(const Activations& work) {
  const auto [activation, gated, y, y_stride, num_rows, count, output, output_stride] = work;
  for (int r = 0; r < num_rows; ++r) {
    const float* row = y + r * y_stride;
    for (int i = 0; i < count; i += kLanes) {
      Floats values;
      if (gated) {
        const Floats first = load(row + 2 * i);
        const Floats second = 2 * (count - i) > kLanes ? load(row + 2 * i + kLanes) : first;
        values = apply(activation, evens(first, second)) * odds(first, second);
      } else {
        values = apply(activation, load(row + i));
      }
      store_up_to(output + r * output_stride + i, values, count - i);
    }
  }
}

void convolve(const Convolution& given) {
  const Convolution work = given;  // so that no store can change it
  for (int i = 0; i < work.count; i += kLanes) {
    Floats sums = load(work.bias + i);
#pragma GCC unroll 4
    for (int j = 0; j < Convolution::kTaps; ++j) {
      sums = fma(load(work.taps[j] + i), load(work.inputs[j] + i), sums);
    }
    store(work.output + i, apply(work.activation, sums));
  }
}

// term() takes a vector or a single float.
template <class Term>
float mean_of(const float* x, int count, const Term& term) {
  Floats sums[2 * kSumVectors] = {};
  int i = 0;
  for (; i + 2 * kSumLanes <= count; i += 2 * kSumLanes) {
#pragma GCC unroll 8
    for (int v = 0; v < 2 * kSumVectors; ++v) sums[v] += term(load(x + i + v * kLanes));
  }
  float sum = sum_of(sums);
  for (; i < count; ++i) sum += term(x[i]);
  return sum / static_cast<float>(count);
}

void normalize(NormKind kind, const float* x, int count, float epsilon, const float* scale,
               float* output) {
  const float mean =
      kind == NormKind::kLayer ? mean_of(x, count, [](auto value) { return value; }) : 0;
  const float variance =
      mean_of(x, count, [mean](auto value) { return (value - mean) * (value - mean); });
  const float inverse = 1 / __builtin_sqrtf(variance + epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const Floats normalized = (load_up_to(x + i, count - i) - mean) * inverse;
    store_up_to(output + i, normalized * load_up_to(scale + i, count - i), count - i);
  }
}

void soft_cap(float* x, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load_up_to(x + i, count - i);
    const Floats e = exp(magnitude(values) * (-2 / cap));
    const Floats capped = cap * (1.0F - e) / (1.0F + e);
    store_up_to(x + i, values < 0.0F ? -capped : capped, count - i);
  }
}

float maximum(const float* x, int count) {
  Floats largest = splat(-kInfinity);
  Floats farthest{};  // NaN once any value is
  const auto take = [&](Floats values) {
    largest = larger(largest, values);
    farthest = larger_magnitude(farthest, magnitude(values));
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) take(load(x + i));
  if (i < count) take(load_first(x + i, count - i));
  if (__builtin_isnan(fold<larger_magnitude>(farthest)[0])) return __builtin_nanf("");
  return fold<larger>(largest)[0] + 0.0F;  // which of two zeros wins depends on their lanes
}

float exponentiate(const float* x, int count, float shift, float* output) {
  // Summing in runs keeps the rounding error small over a whole vocabulary.
  constexpr int kRun = 64 * kSumLanes;
  Floats totals[kSumVectors] = {};
  int i = 0;
  while (i + kSumLanes <= count) {
    Floats sums[kSumVectors] = {};
    for (const int end = count - i < kRun ? count : i + kRun; i + kSumLanes <= end;) {
#pragma GCC unroll 4
      for (int v = 0; v < kSumVectors; ++v, i += kLanes) {
        const Floats values = exp(load(x + i) - shift);
        store(output + i, values);
        sums[v] += values;
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kSumVectors; ++v) totals[v] += sums[v];
  }
#pragma GCC unroll 4
  for (int v = 0; v < kSumVectors; ++v, i += kLanes) {
    if (i >= count) break;
    const Floats values = exp(load_up_to(x + i, count - i) - shift);
    store_up_to(output + i, values, count - i);
    totals[v] += values;
  }
  return sum_of(totals);
}

}  // namespace

extern const Probes kProbes;
extern const WordKernels kWordKernels;
extern const EncoderKernels kEncoderKernels;
extern const MixedKernels kMixedKernels;
extern const KernelSet kKernels;
constinit const KernelSet kKernels{
    .name = kName,
    .rounding = "tuned",
    .quantize = quantize,
    .multiply_integers = multiply_integers,
    .multiply_floats = multiply_floats,
    .multiply_lone_rows = multiply_lone_rows,
    .activate = activate,
    .normalize = normalize,
    .soft_cap = soft_cap,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .convolve = convolve,
    .scan = scan,
    .probes = &kProbes,
    .words = &kWordKernels,
    .encoder = &kEncoderKernels,
#ifdef TRTSTACK_SIMD_avx512
    .mixed = &kMixedKernels,
#endif
};

}  // namespace trtstack::cpu::TRTSTACK_SIMD
