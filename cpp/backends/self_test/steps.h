// The batches that a case is run on.
#pragma once

#include <vector>

#include "backends/self_test/case.h"
#include "runtime/ranks/device.h"

namespace trtstack::self_test {

inline constexpr std::int32_t kBlockTokens = 32;
// Where an operation treats each row alone, its input rows repeat after this many, and the CPU
// computes only these. It is a prime, so no tile's height divides it.
inline constexpr std::int32_t kRowPeriod = 13;

struct Steps {
  std::vector<Batch> batches;
  bool has_independent_rows = false;  // the CPU then runs plain_batch(kRowPeriod) in their place
  std::int32_t num_blocks = 0;        // of KV, or slots of state
};

// An emulator gets fewer and smaller ones than a card.
Steps steps_for(const Case& test, bool is_emulated);
Batch plain_batch(std::int32_t rows);
StepLimits limits_for(const std::vector<Batch>& batches);

}  // namespace trtstack::self_test
