#include "backends/cpu/core_turn.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "support/system_limits.h"

namespace trtstack::cpu {
namespace {

struct CoreQueue {
  explicit CoreQueue(int cores) : total(cores) {}

  const int total;
  std::mutex mutex;
  std::condition_variable changed;
  int taken = 0;
  std::uint64_t num_arrived = 0;
  std::uint64_t num_started = 0;
};

// Never freed, since a step may run while the process exits. A child of fork() has none of the
// threads that held its parent's cores, so it starts afresh.
CoreQueue& core_queue() {
  static CoreQueue* queue = [] {
    pthread_atfork(nullptr, nullptr, [] { queue = new CoreQueue(queue->total); });
    return new CoreQueue(usable_cores());
  }();
  return *queue;
}

}  // namespace

CoreTurn::CoreTurn(int threads) : cores_(std::min(threads, core_queue().total)) {
  CoreQueue& queue = core_queue();
  std::unique_lock lock(queue.mutex);
  const std::uint64_t place = queue.num_arrived++;
  queue.changed.wait(
      lock, [&] { return queue.num_started == place && queue.taken + cores_ <= queue.total; });
  ++queue.num_started;
  queue.taken += cores_;
  queue.changed.notify_all();  // the next may fit too
}

CoreTurn::~CoreTurn() {
  CoreQueue& queue = core_queue();
  const std::lock_guard lock(queue.mutex);
  queue.taken -= cores_;
  queue.changed.notify_all();
}

bool CoreTurn::is_awaited() {
  CoreQueue& queue = core_queue();
  const std::lock_guard lock(queue.mutex);
  return queue.num_arrived > queue.num_started;
}

}  // namespace trtstack::cpu
