#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace trtstack {

// Lets threads wait for a condition on sequentially consistent atomics: they spin briefly, then
// sleep. Signalling costs one load while nobody sleeps.
class WaitSignal {
 public:
  // Long enough to bridge the gaps inside a step and between steps.
  static constexpr std::chrono::microseconds kSpinTime{200};

  template <class Condition>
  void wait_until(const Condition& holds, std::chrono::microseconds spin_time = kSpinTime) {
    while (!spin_until(holds, spin_time)) {
      std::unique_lock lock(mutex_);
      // Set before the last look: a notifier then either sees the flag, or has been seen.
      has_sleepers_ = true;
      if (holds()) return;
      wake_.wait(lock, [&] { return !has_sleepers_ || holds(); });
    }
  }

  void notify() {
    if (!has_sleepers_) return;
    {
      const std::lock_guard lock(mutex_);
      has_sleepers_ = false;
    }
    wake_.notify_all();
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  template <class Condition>
  static bool spin_until(const Condition& holds, std::chrono::microseconds time) {
    constexpr int kSpinsPerClockReading = 32;
    if (holds()) return true;
    const auto deadline = std::chrono::steady_clock::now() + time;
    while (std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < kSpinsPerClockReading; ++i) {
        relax();
        if (holds()) return true;
      }
    }
    return false;
  }

  std::atomic<bool> has_sleepers_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace trtstack
