// All that callers' threads and the executor's thread share.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "executor/channels/event_buffer.h"
#include "executor/channels/inbox.h"
#include "executor/channels/response_queue.h"
#include "executor/channels/stats_log.h"
#include "trtstack/config.h"
#include "trtstack/stats.h"

namespace trtstack {

// Why the latest step failed, if it did.
class Failure {
 public:
  void set(std::optional<std::string> cause) {
    const std::lock_guard lock(mutex_);
    cause_ = std::move(cause);
  }
  std::optional<std::string> get() const {
    const std::lock_guard lock(mutex_);
    return cause_;
  }

 private:
  mutable std::mutex mutex_;
  std::optional<std::string> cause_;
};

struct Channels {
  static constexpr Clock::time_point kIdle = Clock::time_point::max();

  explicit Channels(const ExecutorConfig& config)
      : inbox(config.max_queue_size.value_or(0)),
        iteration_stats(config.iter_stats_max_iterations),
        request_stats(config.request_stats_max_iterations),
        kv_events(config.kv_cache_config.event_buffer_max_size) {}

  Inbox inbox;
  ResponseQueue responses;
  StatsLog<IterationStats> iteration_stats;
  StatsLog<RequestStatsPerIteration> request_stats;
  EventBuffer kv_events;
  Failure failure;
  std::atomic<Clock::time_point> busy_since{kIdle};  // the start of the iteration in progress
};

}  // namespace trtstack
