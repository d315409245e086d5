// One rank's end of what the ranks of an engine compute together.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/engine/plan.h"
#include "runtime/ranks/rank_group.h"
#include "support/arithmetic.h"

namespace trtstack {

// A rank's place among the others. What it refers to outlives the rank's device.
struct Membership {
  RankGroup& group;
  int rank;
  std::span<const Plan> plans;  // of every rank
};

// Where a device puts work that runs later: a cudaStream_t, or null on the CPU.
using DeviceQueue = void*;

// Every rank makes the same calls in the same order, each from its own thread, and every rank gets
// the same bits. Pointers are to the rank's own device. Once a rank has failed, a call throws
// std::runtime_error instead of waiting for it.
class Collective {
 public:
  virtual ~Collective() = default;

  // output = the float32 sum of every rank's input, in rank order, rounded once to `type`.
  virtual void all_reduce(DataType type, const void* input, void* output, std::size_t count,
                          DeviceQueue queue) = 0;

  // Puts the first rows of each rank's logits side by side, in whole_logits().
  virtual void gather_logits(const float* logits, int rows, DeviceQueue queue) = 0;
  // [StepLimits::max_outputs, whole_logits_width(plan)]. The address never changes.
  virtual const float* whole_logits() const = 0;
};

// Every rank's buffer has room for rows of this width, so that all can send equal amounts.
inline std::int32_t widest_logits(std::span<const Plan> plans) {
  return std::ranges::max_element(plans, {}, &Plan::logits_width)->logits_width;
}

// Gathered rows start on cache lines.
inline std::int32_t whole_logits_width(const Plan& plan) {
  return plan.world_size > 1 ? round_up(plan.vocab_size, 16) : plan.logits_width;
}

}  // namespace trtstack
