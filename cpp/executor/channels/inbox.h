// What other threads have for the executor's thread, in the order in which they gave it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>
#include <variant>
#include <vector>

#include "executor/requests/sequence.h"
#include "support/message.h"
#include "trtstack/executor.h"

namespace trtstack {

using Arrivals = std::vector<std::unique_ptr<RequestState>>;

struct Cancel {
  RequestId id = 0;
  std::optional<std::int32_t> sequence_index;  // unset: all of the request
};

struct CancelAll {};

// The rest of a worker's job, which needs the executor's thread.
using Task = std::function<void()>;

using Command = std::variant<Arrivals, Cancel, CancelAll, Task>;

struct News {
  std::vector<Command> commands;
  bool was_woken = false;
  bool is_closed = false;  // no arrival follows these commands
};

class Inbox {
 public:
  // In sequences; 0 sets no bound. A request with more than that fits an empty queue, alone.
  explicit Inbox(std::int32_t max_queue_size) : max_queue_size_(max_queue_size) {}

  // Takes all or none: throws QueueFullError, or std::runtime_error once closed.
  void enqueue(Arrivals arrivals) {
    RequestCount offered;
    for (const auto& request : arrivals) offered.add(*request);
    {
      const std::lock_guard lock(mutex_);
      if (!open_) throw std::runtime_error("the executor has been shut down");
      const std::int64_t waiting = num_enqueued_ - num_dequeued_;
      const bool always_fits = max_queue_size_ == 0 || offered.requests <= (waiting == 0 ? 1 : 0);
      if (!always_fits && waiting + offered.sequences > max_queue_size_) {
        throw QueueFullError(message("the queue is full: it holds ", waiting,
                                     " sequences and was offered ", offered.sequences,
                                     " more, but max_queue_size is ", max_queue_size_));
      }
      num_enqueued_ += offered.sequences;
      commands_.emplace_back(std::move(arrivals));
    }
    changed_.notify_one();
  }

  void post(Command command) {
    {
      const std::lock_guard lock(mutex_);
      commands_.push_back(std::move(command));
    }
    changed_.notify_one();
  }

  // Something that a sequence or a response may be waiting for has happened.
  void wake() {
    {
      const std::lock_guard lock(mutex_);
      woken_ = true;
    }
    changed_.notify_one();
  }

  void close() {
    {
      const std::lock_guard lock(mutex_);
      open_ = false;
      woken_ = true;
    }
    changed_.notify_one();
  }

  bool is_open() const {
    const std::lock_guard lock(mutex_);
    return open_;
  }

  // For the executor's thread.
  News take() {
    const std::lock_guard lock(mutex_);
    return {std::exchange(commands_, {}), std::exchange(woken_, false), !open_};
  }

  // Returns once anything has happened since the last take(), or at the deadline.
  void await_news(std::optional<Clock::time_point> deadline) {
    std::unique_lock lock(mutex_);
    const auto has_news = [this] { return !commands_.empty() || woken_; };
    if (deadline) {
      changed_.wait_until(lock, *deadline, has_news);
    } else {
      changed_.wait(lock, has_news);
    }
  }

  // How many sequences have left the queue, in all.
  void set_num_dequeued(std::int64_t count) {
    const std::lock_guard lock(mutex_);
    num_dequeued_ = count;
  }

 private:
  const std::int32_t max_queue_size_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Command> commands_;
  std::int64_t num_enqueued_ = 0;
  std::int64_t num_dequeued_ = 0;
  bool open_ = true;
  bool woken_ = false;
};

}  // namespace trtstack
