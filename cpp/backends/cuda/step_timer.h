// Times the parts of each step with events, for a profile.
#pragma once

#include <array>
#include <vector>

#include "backends/cuda/handles.h"
#include "backends/cuda/staging_buffer.h"
#include "trtstack/profiler.h"

namespace trtstack::cuda {

class StepTimer {
 public:
  // Waits for the stream, to set the card's clock against the host's.
  explicit StepTimer(cudaStream_t stream);

  // Marks go to this slot from now on. Its previous step has been read, or abandoned.
  void begin_step(int slot);
  void mark();
  // Waits for the slot's last mark. Steps are read in order.
  StepTimes read(int slot);

 private:
  struct Marks {
    std::vector<Event> events;
    std::size_t count = 0;
  };

  cudaStream_t stream_;
  std::array<Marks, kStepsInFlight> slots_;
  int slot_ = 0;
  // The latest mark that was read. CUDA gives intervals as floats, so they must stay short.
  Event origin_;
  std::int64_t origin_time_ = 0;
};

}  // namespace trtstack::cuda
