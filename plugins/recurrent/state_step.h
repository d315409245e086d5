// Where a step's recurrent states come from and go to. Pointers are to device memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/batch.h"

namespace trtstack::cuda {

// As in Batch, but a run whose destination is kNoState, such as a padding row's, keeps no state.
struct StateStep {
  int num_tokens = 0;
  int num_slices = 0;
  const std::int32_t* first_runs = nullptr;  // [num_slices + 1]
  StateRun* runs = nullptr;
  const std::int32_t* slice_offsets = nullptr;  // [num_tokens]: each one's place in its slice
  bool may_have_empty_slices = false;           // whose first run is one of no tokens
};

// One operation's part of every slot.
struct StatePart {
  float* first = nullptr;  // of slot 0; aligned to 16 bytes
  std::int64_t slot_floats = 0;
};

}  // namespace trtstack::cuda
