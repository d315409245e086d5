#include "backends/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <system_error>

#include "runtime/message.h"

namespace trtstack::cpu {
namespace {

// Long enough to bridge the gaps inside a step and between steps.
constexpr std::chrono::microseconds kSpinTime{200};
constexpr int kSpinsPerClockReading = 32;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& holds) {
  if (holds()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < kSpinsPerClockReading; ++i) {
      relax();
      if (holds()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait_until(const Condition& holds) {
  while (!spin_until(holds)) {
    std::unique_lock lock(mutex_);
    // Set before the last look: a notifier then either sees the flag, or has been seen.
    has_sleepers_ = true;
    if (holds()) return;
    wake_.wait(lock, [&] { return !has_sleepers_ || holds(); });
  }
}

void ThreadPool::Signal::notify() {
  if (!has_sleepers_) return;
  {
    const std::lock_guard lock(mutex_);
    has_sleepers_ = false;
  }
  wake_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) : num_threads_(num_threads) {
  try {
    for (int worker = 1; worker < num_threads; ++worker) {
      threads_.emplace_back([this, worker] { serve(worker); });
    }
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error(
        message("cannot start ", num_threads, " threads; lower num_threads: ", error.what()));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  work_ready_.notify();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(const Loop& loop, int grain) {
  loop_ = loop;
  grain_.store(std::max(grain, 1), std::memory_order_relaxed);
  unfinished_.store(loop.count, std::memory_order_relaxed);
  unclaimed_ = loop.count;
  work_ready_.notify();
  take_ranges(0);
  loop_done_.wait_until([&] { return unfinished_ == 0; });
}

// Ranges shrink as the loop drains: long ones stream well, and short ones even out the finish.
void ThreadPool::take_ranges(int worker) {
  int finished = 0;
  for (int left = unclaimed_; left > 0;) {
    const int share = std::max(grain_.load(std::memory_order_relaxed), left / (2 * num_threads_));
    const int size = std::min(left, share);
    if (!unclaimed_.compare_exchange_weak(left, left - size)) continue;
    const int begin = loop_.count - left;
    loop_.call(loop_.body, begin, begin + size, worker);
    finished += size;
    left = unclaimed_;
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) loop_done_.notify();
}

void ThreadPool::serve(int worker) {
  while (!stopping_) {
    take_ranges(worker);
    work_ready_.wait_until([&] { return unclaimed_ > 0 || stopping_; });
  }
}

}  // namespace trtstack::cpu
