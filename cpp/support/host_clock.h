#pragma once

#include <chrono>
#include <cstdint>

namespace trtstack {

// Now, as StepTimes counts it.
inline std::int64_t steady_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace trtstack
