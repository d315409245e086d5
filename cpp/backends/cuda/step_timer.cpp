#include "backends/cuda/step_timer.h"

#include <cmath>
#include <span>
#include <utility>

#include "support/host_clock.h"

namespace trtstack::cuda {

StepTimer::StepTimer(cudaStream_t stream) : stream_(stream), origin_(make_event(cudaEventDefault)) {
  check(cudaEventRecord(origin_.get(), stream), "reading the card's clock");
  check(cudaEventSynchronize(origin_.get()), "reading the card's clock");
  origin_time_ = steady_nanoseconds();
}

void StepTimer::begin_step(int slot) {
  slot_ = slot;
  slots_[slot].count = 0;
}

void StepTimer::mark() {
  Marks& marks = slots_[slot_];
  if (marks.count == marks.events.size()) marks.events.push_back(make_event(cudaEventDefault));
  check(cudaEventRecord(marks.events[marks.count++].get(), stream_), "timing a step");
}

StepTimes StepTimer::read(int slot) {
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

}  // namespace trtstack::cuda
