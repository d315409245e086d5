// What turns the first product's gates and ups into the second one's input.
#pragma once

#include "activation/functions.cuh"
#include "experts/stages.h"

namespace trtstack::cuda::experts {

// One vector of the result of `expert`, from the rounded sums at `pairs`. It starts at `column` of
// the result, and comes from `*row` of the layer's input.
template <typename T>
__device__ __forceinline__ uint4 gate_vector(const Gating& gating, const uint4* pairs, int expert,
                                             const std::int32_t* row, int column) {
  const ExpertsGate& gate = gating.gate;
  float gates[kVectorSize];
  float ups[kVectorSize];
  load_gated<T>(pairs, gates, ups);
  if (gate.weighs_input) {
    const Choice* choice = gating.choices + *row * gating.top_k;
    while (choice->expert != expert) ++choice;
    const auto weigh = [weight = choice->weight](float x) { return __fmul_rn(x, weight); };
    transform(gates, weigh);
    transform(ups, weigh);
  }
  if (gate.bias != nullptr) {
    const auto* bias =
        reinterpret_cast<const float2*>(gate.bias) + std::int64_t{expert} * gating.width + column;
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) {
      gates[j] = __fadd_rn(gates[j], bias[j].x);
      ups[j] = __fadd_rn(ups[j], bias[j].y);
    }
  }
  if (gate.limit > 0) {  // by comparisons, which let a NaN through
    const float limit = gate.limit;
    transform(gates, [&](float x) { return __fmul_rn(x > limit ? limit : x, gate.alpha); });
    transform(ups, [&](float x) {
      const float clamped = fabsf(x) > limit ? copysignf(limit, x) : x;
      return __fdividef(__fadd_rn(clamped, gate.up_offset), gate.alpha);
    });
  }
  activate(gating.activation, gates);
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) gates[j] *= ups[j];
  return pack_vector<T>(gates);
}

// The same, where there is no gate.
template <typename T>
__device__ __forceinline__ uint4 activate_vector(const Gating& gating, uint4 sums) {
  float values[kVectorSize];
  unpack_vector<T>(sums, values);
  activate(gating.activation, values);
  return pack_vector<T>(values);
}

}  // namespace trtstack::cuda::experts
