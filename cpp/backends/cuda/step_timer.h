// Times the parts of each step with events, for a profile.
#pragma once

#include <array>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "backends/cuda/handles.h"
#include "backends/cuda/staging_buffer.h"
#include "support/host_clock.h"
#include "trtstack/profiler.h"

namespace trtstack::cuda {

class StepTimer {
 public:
  // Waits for the stream, to set the card's clock against the host's.
  explicit StepTimer(cudaStream_t stream) : stream_(stream), origin_(make_event(cudaEventDefault)) {
    check(cudaEventRecord(origin_.get(), stream), "reading the card's clock");
    check(cudaEventSynchronize(origin_.get()), "reading the card's clock");
    origin_time_ = steady_nanoseconds();
  }

  // Marks go to this slot from now on. Its previous step has been read, or abandoned.
  void begin_step(int slot) {
    slot_ = slot;
    slots_[slot].count = 0;
  }

  void mark() {
    Marks& marks = slots_[slot_];
    if (marks.count == marks.events.size()) marks.events.push_back(make_event(cudaEventDefault));
    check(cudaEventRecord(marks.events[marks.count++].get(), stream_), "timing a step");
  }

  // Waits for the slot's last mark. Steps are read in order.
  StepTimes read(int slot) {
    const std::span events(slots_[slot].events.data(), slots_[slot].count);
    check(cudaEventSynchronize(events.back().get()), "timing a step");
    StepTimes times;
    times.reserve(events.size());
    for (const Event& event : events) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, origin_.get(), event.get()), "timing a step");
      times.push_back(origin_time_ + std::llround(1e6 * milliseconds));
    }
    std::swap(origin_, events.back());
    origin_time_ = times.back();
    return times;
  }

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
