// The public entry point: runs an engine directory on its own thread, with in-flight batching.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "trtstack/config.h"
#include "trtstack/kv_events.h"
#include "trtstack/request.h"
#include "trtstack/response.h"
#include "trtstack/stats.h"

namespace trtstack {

class Runner;

// The queue would hold more than ExecutorConfig::max_queue_size sequences.
class QueueFullError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Every method may be called from any thread.
class Executor {
 public:
  using Timeout = std::optional<std::chrono::milliseconds>;

  // Throws std::invalid_argument for a bad config, std::runtime_error for an unusable engine.
  explicit Executor(const std::filesystem::path& engine_dir, const ExecutorConfig& config = {});
  Executor(std::unique_ptr<Runner> runner, const ExecutorConfig& config);
  // With a runner that drafts for the other; config.speculative_config must be set.
  Executor(std::unique_ptr<Runner> draft_runner, std::unique_ptr<Runner> runner,
           const ExecutorConfig& config);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();  // cancels whatever is unfinished

  // A request that cannot be served gets an error response. These throw only QueueFullError,
  // which enqueues nothing, or std::runtime_error after shutdown.
  RequestId enqueue_request(Request request);
  std::vector<RequestId> enqueue_requests(std::vector<Request> requests);

  // These return once there is a response, the timeout has passed, or the executor has stopped.
  // An id that is unknown, or whose last response was already taken, is std::invalid_argument.
  std::vector<Response> await_responses(Timeout timeout = {});
  std::vector<Response> await_responses(RequestId id, Timeout timeout = {});
  std::size_t get_num_responses_ready(std::optional<RequestId> id = {}) const;

  // Asynchronous. The request ends with kCancelled and keeps its tokens. Ended ids are ignored.
  void cancel_request(RequestId id);
  // The same for one sequence of a request; its other sequences go on. A beam search ends whole.
  void cancel_sequence(RequestId id, std::int32_t sequence_index);
  void cancel_all_requests();

  // Each call takes what has been buffered since the previous one.
  std::vector<IterationStats> get_latest_iteration_stats();
  std::vector<RequestStatsPerIteration> get_latest_request_stats();
  // The sizes of the batch, the pools and the tiers, from before the first iteration.
  const IterationStats& initial_stats() const;
  // Waits as await_responses() does. Empty at once if KvCacheConfig::event_buffer_max_size is 0.
  std::vector<KvCacheEvent> get_latest_kv_cache_events(Timeout timeout = {});

  const ExecutorLimits& limits() const;
  bool can_enqueue_requests() const;
  // Why the latest step failed, if it did. A later step that succeeds clears it.
  std::optional<std::string> failure() const;
  // How long the iteration in progress has run, or zero while idle. It grows if a step hangs.
  std::chrono::duration<double> iteration_age() const;

  // Refuses new requests from now on, and waits for the accepted ones to end. Returns whether
  // they have; it may be called again.
  bool shutdown(Timeout timeout = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace trtstack
