// Threads that live as long as the device, and share each loop with its caller.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "support/wait_signal.h"

namespace trtstack::cpu {

// Each thread starts on its own contiguous share of a loop, so that it streams through memory, and
// then takes what is left of the others' shares. A loop ends when its items are done, not when
// every thread has seen it, so a descheduled thread holds nobody up unless it has a range in hand.
//
// The pools of an engine's ranks are a team, whose threads may take from each other's loops.
class ThreadPool {
 public:
  // The threads of each pool in the team. A pool's calling thread counts as one.
  ThreadPool(std::span<const int> team, int member);
  explicit ThreadPool(int num_threads) : ThreadPool({&num_threads, 1}, 0) {}
  ~ThreadPool();

  int size() const { return team_size_; }  // of the team: all who may work on a loop

  // Calls body(begin, end, worker) on ranges that cover [0, count) once, and waits for them. Ranges
  // begin at multiples of `grain`, which is positive. Calls that overlap in time have different
  // workers, below size(). The body must not throw. One thread at a time may call this.
  template <class Body>
  void for_ranges(int count, int grain, const Body& body) {
    if (count <= 0) return;
    if (count <= grain || team_size_ == 1) return body(0, count, first_worker_);
    const auto call = [](const void* erased, int begin, int end, int worker) {
      (*static_cast<const Body*>(erased))(begin, end, worker);
    };
    run({call, &body, count, grain, expected_});
  }

  // Any thread may ask.
  bool has_unclaimed_work() const;
  // This pool's threads take what is unclaimed of the other's loop. It is called as a loop is.
  void assist(ThreadPool& other);

  // A hint: a later loop will stream through these bytes. From the end of the next loop on, a
  // thread that has to wait fetches the start of its share of them, so that the memory does not
  // idle.
  void expect(std::span<const std::byte> bytes) { expected_ = bytes; }

  // Others need the cores: the threads sleep until the next loop, without spinning first.
  void rest() { resting_ = true; }

 private:
  static constexpr int kCacheLine = 64;

  struct Loop {
    void (*call)(const void* body, int begin, int end, int worker) = nullptr;
    const void* body = nullptr;
    int count = 0;
    int grain = 0;
    std::span<const std::byte> expected;
  };

  // One thread's progress through its share of the expected bytes.
  struct Lookahead {
    void aim(std::span<const std::byte> expected, int worker, int num_threads);
    void advance();

    const std::byte* whole = nullptr;
    std::span<const std::byte> left;
  };

  // Counted in grains.
  struct alignas(8) Range {
    int begin = 0;
    int end = 0;

    int size() const { return end - begin; }
  };

  // What is unclaimed of one thread's share. Its owner claims from the front, others from the back.
  struct alignas(kCacheLine) Share {
    Range claim(bool from_front);

    std::atomic<Range> left;
  };

  void run(const Loop& loop);
  void take_ranges(int worker, Lookahead& lookahead);
  void serve(int thread);
  void stop();

  const int num_threads_;
  const int first_worker_;  // the caller's number in the team
  const int team_size_;
  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  WaitSignal work_ready_;
  WaitSignal loop_done_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> resting_ = false;
  alignas(kCacheLine) std::span<const std::byte> expected_;
  Lookahead callers_lookahead_;
  alignas(kCacheLine) Loop loop_;  // read only while holding a range, which keeps it from ending
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;  // grains
};

}  // namespace trtstack::cpu
