// How long a rank may take to submit or to collect a step.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace trtstack::cuda {

// TRTSTACK_STEP_TIMEOUT. Throws std::invalid_argument if that is no positive whole number.
std::chrono::seconds read_step_timeout();

class StepDeadline {
 public:
  // The rank's thread is timed while one of these lives. One inside another starts the time anew.
  class Timed {
   public:
    explicit Timed(StepDeadline& deadline);
    Timed(const Timed&) = delete;
    Timed& operator=(const Timed&) = delete;
    ~Timed();

   private:
    StepDeadline& deadline_;
  };

  explicit StepDeadline(std::chrono::seconds limit) : limit_(limit) {}

  // A watchdog calls this after each `interval`. It throws std::runtime_error once the time is up.
  // Calls are counted and no clock is read, so a process that was suspended is not late.
  void count(std::chrono::milliseconds interval);

 private:
  std::chrono::seconds limit_;
  std::atomic<int> depth_ = 0;
  std::atomic<std::uint64_t> progress_ = 0;
  // The watchdog's own.
  std::uint64_t seen_progress_ = 0;
  std::chrono::milliseconds waited_{0};
};

}  // namespace trtstack::cuda
