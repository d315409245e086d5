// The executor's thread: takes commands, keeps the runner fed, and hands out what comes back.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "executor/inbox.h"
#include "executor/request_table.h"
#include "executor/response_queue.h"
#include "executor/scheduler.h"
#include "executor/stats_log.h"
#include "executor/step.h"
#include "kv_cache/kv_cache.h"
#include "runtime/runner.h"

namespace trtstack {

// All that callers' threads and the executor's thread share.
struct Channels {
  explicit Channels(const ExecutorConfig& config)
      : inbox(config.max_queue_size.value_or(0)),
        iteration_stats(config.iter_stats_max_iterations),
        request_stats(config.request_stats_max_iterations) {}

  Inbox inbox;
  ResponseQueue responses;
  StatsLog<IterationStats> iteration_stats;
  StatsLog<RequestStatsPerIteration> request_stats;
};

class StepLoop {
 public:
  StepLoop(std::unique_ptr<Runner> runner, const ExecutorConfig& config, Channels& channels);

  const ExecutorLimits& limits() const { return limits_; }

  // Returns once the inbox is closed and every request has ended.
  void run();

 private:
  static constexpr std::int32_t kMaxStepsInFlight = 2;

  void obey(Command& command);
  void iterate();
  bool submit_step();
  void collect_step();
  void abandon_steps(std::string cause);
  void record_stats(const Step& step);
  void deliver();

  std::int32_t steps_in_flight() const {
    return static_cast<std::int32_t>(submitted_ - collected_);
  }
  Step& step_with_id(StepId id) { return steps_[id % kMaxStepsInFlight]; }

  Channels& channels_;
  std::unique_ptr<Runner> runner_;
  std::int32_t max_steps_in_flight_;
  KvCache cache_;
  ExecutorLimits limits_;
  Scheduler scheduler_;
  RequestTable requests_;

  Batch batch_;
  std::array<Step, kMaxStepsInFlight> steps_;
  StepId submitted_ = 0;
  StepId collected_ = 0;
  // Differs from steps_in_flight() only after an exception: the runner's own leaves it no step.
  std::int32_t steps_in_runner_ = 0;

  std::uint64_t iteration_ = 0;
  Clock::time_point iteration_start_;
  std::int64_t num_ended_at_last_stats_ = 0;
};

}  // namespace trtstack
