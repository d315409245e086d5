// The executor's thread: takes commands, keeps the runner fed, and hands out what comes back.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "executor/channels/channels.h"
#include "executor/decoding/host_draws.h"
#include "executor/guided/grammar_compiler.h"
#include "executor/guided/mask_workers.h"
#include "executor/images/image_encoder.h"
#include "executor/requests/adapter_cache.h"
#include "executor/requests/request_table.h"
#include "executor/speculation/speculator.h"
#include "executor/steps/planned_step.h"
#include "executor/steps/scheduler.h"
#include "kv_cache/kv_cache.h"
#include "runtime/runner.h"

namespace trtstack {

class StepLoop {
 public:
  // `draft_runner` may be null.
  StepLoop(std::unique_ptr<Runner> draft_runner, std::unique_ptr<Runner> runner,
           const ExecutorConfig& config, Channels& channels);

  const ExecutorLimits& limits() const { return limits_; }
  IterationStats idle_stats() const;
  const std::optional<TowerInfo>& tower() const { return runner_->info().tower; }

  // Returns once the inbox is closed and every request has ended.
  void run();

 private:
  static constexpr std::int32_t kMaxStepsInFlight = 2;

  void obey(Command& command);
  void queue_when_guided(RequestState& request);
  bool iterate();
  bool needs_results_of(const PlannedStep& in_flight);
  bool submit_step();
  void collect_step();
  bool encode_images();
  void abandon_steps(std::string cause);
  void record_stats(const PlannedStep& step);
  void deliver();
  bool shrink_pools();
  void sleep();

  std::int32_t steps_in_flight() const {
    return static_cast<std::int32_t>(submitted_ - collected_);
  }
  PlannedStep& step_with_id(StepId id) { return steps_[id % kMaxStepsInFlight]; }

  Channels& channels_;
  std::unique_ptr<Runner> runner_;
  std::int32_t max_steps_in_flight_;
  std::optional<EventRecorder> events_;  // outlives the cache
  KvCache cache_;
  ExecutorLimits limits_;
  std::unique_ptr<KvTiers> tiers_;  // these two may be null, and must outlive the sequences
  std::unique_ptr<Speculator> speculator_;
  Scheduler scheduler_;
  RequestTable requests_;
  GrammarCompiler grammars_;
  MaskWorkers masks_;
  HostDraws host_draws_;
  AdapterCache adapters_;
  ImageEncoder images_;

  Batch batch_;
  std::array<PlannedStep, kMaxStepsInFlight> steps_;
  StepId submitted_ = 0;
  StepId collected_ = 0;
  Clock::time_point collected_at_;
  // Differs from steps_in_flight() only after an exception: the runner's own leaves it no step.
  std::int32_t steps_in_runner_ = 0;

  std::uint64_t iteration_ = 0;
  Clock::time_point iteration_start_;
  std::int64_t num_ended_at_last_stats_ = 0;
};

}  // namespace trtstack
