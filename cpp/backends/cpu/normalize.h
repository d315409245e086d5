// The arithmetic of a norm, over a row or over one head.
#pragma once

#include <array>
#include <cmath>
#include <numeric>

#include "runtime/plan.h"

namespace trtstack::cpu {

// Sums in independent lanes, so that the compiler can vectorize it without reordering anything.
template <class Term>
float mean_of(const float* x, int count, const Term& term) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> sums{};
  const float* const end = x + count;
  for (; end - x >= kLanes; x += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(x[lane]);
  }
  for (; x != end; ++x) sums[0] += term(*x);
  return std::accumulate(sums.begin(), sums.end(), 0.0F) / static_cast<float>(count);
}

// output may be x.
inline void normalize(NormKind kind, const float* x, int width, float epsilon, const float* scale,
                      float* output) {
  const float mean =
      kind == NormKind::kLayer ? mean_of(x, width, [](float value) { return value; }) : 0;
  const float variance =
      mean_of(x, width, [mean](float value) { return (value - mean) * (value - mean); });
  const float inverse = 1 / std::sqrt(variance + epsilon);
  for (int i = 0; i < width; ++i) output[i] = (x[i] - mean) * inverse * scale[i];
}

}  // namespace trtstack::cpu
