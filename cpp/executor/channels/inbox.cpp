#include "executor/channels/inbox.h"

#include <iterator>
#include <stdexcept>
#include <string>
#include <utility>

#include "trtstack/executor.h"

namespace trtstack {

void Inbox::enqueue(Arrivals arrivals) {
  RequestCount offered;
  for (const auto& request : arrivals) offered.add(*request);
  {
    const std::lock_guard lock(mutex_);
    if (!open_) throw std::runtime_error("the executor has been shut down");
    const std::int64_t waiting = num_enqueued_ - num_dequeued_;
    const bool always_fits = max_queue_size_ == 0 || offered.requests <= (waiting == 0 ? 1 : 0);
    if (!always_fits && waiting + offered.sequences > max_queue_size_) {
      throw QueueFullError("the queue is full: it holds " + std::to_string(waiting) +
                           " sequences and was offered " + std::to_string(offered.sequences) +
                           " more, but max_queue_size is " + std::to_string(max_queue_size_));
    }
    num_enqueued_ += offered.sequences;
    commands_.emplace_back(std::move(arrivals));
  }
  changed_.notify_one();
}

void Inbox::post(Command command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
  }
  changed_.notify_one();
}

void Inbox::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  changed_.notify_one();
}

void Inbox::close() {
  {
    const std::lock_guard lock(mutex_);
    open_ = false;
    woken_ = true;
  }
  changed_.notify_one();
}

bool Inbox::is_open() const {
  const std::lock_guard lock(mutex_);
  return open_;
}

News Inbox::take() {
  const std::lock_guard lock(mutex_);
  return {std::exchange(commands_, {}), std::exchange(woken_, false), !open_};
}

void Inbox::await_news(std::optional<Clock::time_point> deadline) {
  std::unique_lock lock(mutex_);
  const auto has_news = [this] { return !commands_.empty() || woken_; };
  if (deadline) {
    changed_.wait_until(lock, *deadline, has_news);
  } else {
    changed_.wait(lock, has_news);
  }
}

void Inbox::set_num_dequeued(std::int64_t count) {
  const std::lock_guard lock(mutex_);
  num_dequeued_ = count;
}

}  // namespace trtstack
