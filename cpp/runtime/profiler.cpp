#include "trtstack/profiler.h"

#include <span>

namespace trtstack {

std::vector<Ceilings> Profiler::ceilings() const {
  const std::lock_guard lock(mutex_);
  return ceilings_;
}

Profiler::Recording Profiler::take() {
  const std::lock_guard lock(mutex_);
  offered_bytes_ = 0;
  return std::exchange(recording_, {});
}

void Profiler::set_ceilings(std::vector<Ceilings> ceilings) {
  const std::lock_guard lock(mutex_);
  ceilings_ = std::move(ceilings);
}

// Dropped steps count too, so that a recording has no holes.
void Profiler::record(StepProfile step) {
  const std::lock_guard lock(mutex_);
  offered_bytes_ += sizeof(step) + std::span(step.slices).size_bytes();
  for (const StepTimes& times : step.times) offered_bytes_ += std::span(times).size_bytes();
  if (offered_bytes_ > max_bytes_) {
    ++recording_.num_dropped;
  } else {
    recording_.steps.push_back(std::move(step));
  }
}

}  // namespace trtstack
