// Statistics of the latest iterations, kept until a caller takes them.
#pragma once

#include <cstddef>
#include <deque>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

namespace trtstack {

template <typename Entry>
class StatsLog {
 public:
  explicit StatsLog(std::size_t capacity) : capacity_(capacity) {}

  bool is_enabled() const { return capacity_ > 0; }

  void add(Entry entry) {
    const std::lock_guard lock(mutex_);
    entries_.push_back(std::move(entry));
    if (entries_.size() > capacity_) entries_.pop_front();
  }

  std::vector<Entry> take() {
    std::deque<Entry> taken;
    {
      const std::lock_guard lock(mutex_);
      taken.swap(entries_);
    }
    return {std::make_move_iterator(taken.begin()), std::make_move_iterator(taken.end())};
  }

 private:
  const std::size_t capacity_;
  std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace trtstack
