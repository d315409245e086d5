// What other threads have for the executor's thread, in the order in which they gave it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include "executor/requests/sequence.h"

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
  void enqueue(Arrivals arrivals);
  void post(Command command);
  // Something that a sequence or a response may be waiting for has happened.
  void wake();
  void close();
  bool is_open() const;

  // For the executor's thread.
  News take();
  // Returns once anything has happened since the last take(), or at the deadline.
  void await_news(std::optional<Clock::time_point> deadline);
  // How many sequences have left the queue, in all.
  void set_num_dequeued(std::int64_t count);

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
