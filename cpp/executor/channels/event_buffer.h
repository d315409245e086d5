// The KV cache's latest events, kept until a caller takes them.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

#include "executor/clock.h"
#include "trtstack/kv_events.h"

namespace trtstack {

class EventBuffer {
 public:
  explicit EventBuffer(std::size_t capacity) : capacity_(capacity) {}

  bool is_enabled() const { return capacity_ > 0; }

  void add(std::vector<KvCacheEvent> events) {
    if (events.empty()) return;
    const std::lock_guard lock(mutex_);
    for (KvCacheEvent& event : events) events_.push_back(std::move(event));
    while (events_.size() > capacity_) events_.pop_front();
    changed_.notify_all();
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    changed_.notify_all();
  }

  std::vector<KvCacheEvent> await(Timeout timeout) {
    std::unique_lock lock(mutex_);
    wait_until_true(changed_, lock, timeout,
                    [this] { return !events_.empty() || is_stopped_ || !is_enabled(); });
    std::deque<KvCacheEvent> taken = std::exchange(events_, {});
    lock.unlock();
    return {std::make_move_iterator(taken.begin()), std::make_move_iterator(taken.end())};
  }

 private:
  const std::size_t capacity_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<KvCacheEvent> events_;
  bool is_stopped_ = false;
};

}  // namespace trtstack
