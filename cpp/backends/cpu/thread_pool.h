// Threads that live as long as the device, and share each loop with its caller.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace trtstack::cpu {

// Threads claim ranges of a loop as they become free. A loop ends when its items are done, not when
// every thread has seen it, so a thread that the system has descheduled holds nobody up unless it
// has a range in hand.
class ThreadPool {
 public:
  // The calling thread counts as one.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();

  int size() const { return num_threads_; }

  // Calls body(begin, end, worker) on ranges that cover [0, count) once, and waits for them. All
  // but the last have at least `grain` items. Calls that overlap in time have different workers,
  // below size(). The body must not throw. One thread at a time may call this.
  template <class Body>
  void for_ranges(int count, int grain, const Body& body) {
    if (count <= 0) return;
    if (count <= grain || num_threads_ == 1) return body(0, count, 0);
    const auto call = [](const void* erased, int begin, int end, int worker) {
      (*static_cast<const Body*>(erased))(begin, end, worker);
    };
    run({call, &body, count}, grain);
  }

 private:
  struct Loop {
    void (*call)(const void* body, int begin, int end, int worker) = nullptr;
    const void* body = nullptr;
    int count = 0;
  };

  // Lets threads wait for a condition on sequentially consistent atomics: they spin briefly, then
  // sleep. Signalling costs one load while nobody sleeps.
  class Signal {
   public:
    template <class Condition>
    void wait_until(const Condition& holds);
    void notify();

   private:
    std::atomic<bool> has_sleepers_ = false;
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  void run(const Loop& loop, int grain);
  void take_ranges(int worker);
  void serve(int worker);
  void stop();

  static constexpr int kCacheLine = 64;

  const int num_threads_;
  std::vector<std::thread> threads_;
  Signal work_ready_;
  Signal loop_done_;
  alignas(kCacheLine) std::atomic<int> unclaimed_ = 0;
  std::atomic<int> grain_ = 1;
  std::atomic<bool> stopping_ = false;
  Loop loop_;  // read only while holding a range, which keeps the loop from ending
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
};

}  // namespace trtstack::cpu
