// Timeouts and deadlines.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

namespace trtstack {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Timeout = std::optional<std::chrono::milliseconds>;

// Clamped, since a caller's "forever" would overflow the clock.
inline Clock::time_point time_after(Clock::time_point start, std::chrono::milliseconds span) {
  return start + std::clamp<std::chrono::milliseconds>(span, {}, std::chrono::years(100));
}

template <typename Predicate>
void wait_until_true(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                     Timeout timeout, Predicate predicate) {
  if (timeout) {
    changed.wait_until(lock, time_after(Clock::now(), *timeout), predicate);
  } else {
    changed.wait(lock, predicate);
  }
}

}  // namespace trtstack
