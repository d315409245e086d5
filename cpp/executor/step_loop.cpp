#include "executor/step_loop.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>
#include <variant>

#include "executor/admission.h"
#include "executor/batch_builder.h"
#include "executor/step_results.h"

namespace trtstack {

StepLoop::StepLoop(std::unique_ptr<Runner> runner, const ExecutorConfig& config, Channels& channels)
    : channels_(channels),
      runner_(std::move(runner)),
      max_steps_in_flight_(std::min(runner_->info().max_steps_in_flight, kMaxStepsInFlight)),
      cache_(runner_->info().kv_pools, runner_->info().tokens_per_block,
             config.kv_cache_config.enable_partial_reuse),
      limits_(resolve_limits(config, runner_->info(), cache_.max_sequence_length())),
      scheduler_(cache_, config, limits_, runner_->info().max_outputs),
      requests_(scheduler_, cache_, limits_.vocab_size) {
  batch_.block_tables.resize(runner_->info().kv_pools.size());
}

void StepLoop::run() {
  while (true) {
    const bool idle = requests_.num_live() == 0;
    std::vector<Command> commands = channels_.inbox.take(/*wait=*/idle);
    if (idle && commands.empty()) return;
    if (idle) iteration_start_ = Clock::now();
    for (Command& command : commands) obey(command);
    requests_.end_overdue(Clock::now());

    try {
      iterate();
    } catch (const std::exception& error) {
      abandon_steps(error.what());
    } catch (...) {
      abandon_steps("unknown error");
    }
    // A caller who has the last response finds statistics that show the executor idle.
    if (requests_.num_live() == 0 && requests_.num_ended() > num_ended_at_last_stats_) {
      record_stats({});
    }
    deliver();
    requests_.free_ended(submitted_, collected_);
  }
}

void StepLoop::obey(Command& command) {
  if (auto* arrivals = std::get_if<Arrivals>(&command)) {
    for (auto& request : *arrivals) requests_.add(std::move(request));
  } else if (const auto* cancel = std::get_if<Cancel>(&command)) {
    requests_.cancel(cancel->id, cancel->sequence_index);
  } else {
    requests_.cancel_all();
  }
}

// With two steps in flight, this submits step N + 1 and then waits for step N.
void StepLoop::iterate() {
  if (requests_.num_live() > 0) {
    deliver();  // cancellations do not wait for the step
    if (!submit_step() || steps_in_flight() == max_steps_in_flight_) collect_step();
  }
  if (requests_.num_live() == 0) collect_step();
}

bool StepLoop::submit_step() {
  Step& step = step_with_id(submitted_ + 1);
  scheduler_.plan(step, /*step_in_flight=*/steps_in_flight() > 0);
  if (step.slices.empty()) return false;
  channels_.inbox.set_num_dequeued(requests_.num_dequeued());
  step.id = ++submitted_;
  build_batch(step, cache_, batch_);
  steps_in_runner_ = 0;
  runner_->submit(batch_);
  steps_in_runner_ = steps_in_flight();
  return true;
}

void StepLoop::collect_step() {
  if (steps_in_flight() == 0) return;
  steps_in_runner_ = 0;
  const StepResult result = runner_->collect();
  const Step& step = step_with_id(++collected_);
  steps_in_runner_ = steps_in_flight();
  apply_results(step, result, limits_.vocab_size, cache_, requests_);
  record_stats(step);
}

// Fails the requests that were running. Those in the queue get their own try.
void StepLoop::abandon_steps(std::string cause) {
  try {
    for (; steps_in_runner_ > 0; --steps_in_runner_) runner_->collect();
  } catch (const std::exception& error) {
    steps_in_runner_ = 0;
    cause.append("; then ").append(error.what());
  }
  collected_ = submitted_;
  cache_.step_collected(collected_);
  requests_.fail_running("the engine failed to run a step: " + cause);
  record_stats({});
}

void StepLoop::record_stats(const Step& step) {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double, std::milli> latency = now - iteration_start_;
  if (channels_.iteration_stats.is_enabled()) {
    const MemoryUsage memory = runner_->memory_usage();
    channels_.iteration_stats.add({
        .timestamp = current_timestamp(),
        .iter = iteration_,
        .iter_latency_ms = latency.count(),
        .num_active_requests = requests_.num_live() - requests_.num_queued(),
        .num_queued_requests = requests_.num_queued(),
        .num_completed_requests =
            static_cast<std::int32_t>(requests_.num_ended() - num_ended_at_last_stats_),
        .max_num_active_requests = limits_.max_batch_size,
        .gpu_mem_usage = memory.gpu,
        .cpu_mem_usage = memory.cpu,
        .pinned_mem_usage = memory.pinned,
        .kv_cache_stats = cache_.stats(),
        .inflight_batching_stats = step.stats,
    });
  }
  if (channels_.request_stats.is_enabled()) {
    channels_.request_stats.add({iteration_, requests_.request_stats(step.slices)});
  }
  ++iteration_;
  iteration_start_ = now;
  num_ended_at_last_stats_ = requests_.num_ended();
}

void StepLoop::deliver() {
  if (requests_.outbox().empty()) return;
  channels_.inbox.set_num_dequeued(requests_.num_dequeued());
  channels_.responses.deliver(requests_.outbox());
}

}  // namespace trtstack
