#include "executor/steps/step_loop.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <exception>
#include <utility>
#include <variant>

#include "executor/requests/admission.h"
#include "executor/steps/step_results.h"

namespace trtstack {
namespace {

// Local time in TensorRT-LLM's form: "12-31-2025 23:59:59.123456".
std::string current_timestamp() {
  using std::chrono::system_clock;
  const system_clock::time_point now = system_clock::now();
  const std::time_t seconds = system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::array<char, 32> text{};
  const std::size_t length = std::strftime(text.data(), text.size(), "%m-%d-%Y %H:%M:%S.", &local);

  const auto microseconds = now.time_since_epoch() / std::chrono::microseconds(1) % 1'000'000;
  return std::string(text.data(), length) + std::to_string(1'000'000 + microseconds).substr(1);
}

}  // namespace

StepLoop::StepLoop(std::unique_ptr<Runner> draft_runner, std::unique_ptr<Runner> runner,
                   const ExecutorConfig& config, Channels& channels)
    : channels_(channels),
      runner_(std::move(runner)),
      max_steps_in_flight_(std::min(runner_->info().max_steps_in_flight, kMaxStepsInFlight)),
      cache_(runner_->info().kv_pools, runner_->info().tokens_per_block,
             config.kv_cache_config.enable_partial_reuse, runner_->info().state_pool),
      limits_(resolve_limits(config, runner_->info(), cache_.max_sequence_length())),
      tiers_(open_kv_tiers(config.kv_cache_config, cache_, *runner_,
                           [&inbox = channels.inbox] { inbox.wake(); })),
      scheduler_(cache_, tiers_.get(), config, limits_, runner_->info()),
      requests_(scheduler_, cache_, tiers_.get(), limits_.vocab_size),
      grammars_(config.guided_decoding_config.value_or(GuidedDecodingConfig()), limits_.vocab_size,
                channels.inbox, requests_),
      masks_(channels.inbox, requests_),
      host_draws_(config.logits_post_processor_config.processor_batched, limits_.vocab_size,
                  scheduler_, requests_),
      adapters_(config.peft_cache_config, runner_->adapter_access(), channels.inbox, requests_,
                [this](RequestState& request) { queue_when_guided(request); }),
      images_(*runner_, limits_) {
  speculator_ = make_speculator(config.speculative_config, std::move(draft_runner), cache_, limits_,
                                runner_->info());
  batch_.block_tables.resize(runner_->info().kv_pools.size());
  if (channels.kv_events.is_enabled()) {
    const auto token_of = [this](TokenId key) { return token_of_key(key, tower()); };
    cache_.set_recorder(
        &events_.emplace(runner_->info().kv_pools, limits_.max_seq_len, owner_of, token_of));
    channels.kv_events.add(events_->take());
  }
}

IterationStats StepLoop::idle_stats() const {
  return {.timestamp = current_timestamp(),
          .max_num_active_requests = limits_.max_batch_size,
          .kv_cache_stats = cache_.stats(),
          .kv_tier_stats = tiers_ != nullptr ? tiers_->stats() : std::vector<KvTierStats>()};
}

void StepLoop::run() {
  iteration_start_ = Clock::now();
  while (true) {
    channels_.busy_since = Clock::now();
    News news = channels_.inbox.take();
    for (Command& command : news.commands) obey(command);
    requests_.end_overdue(Clock::now());
    adapters_.advance();

    bool has_worked = true;
    try {
      has_worked = iterate();
    } catch (const std::exception& error) {
      abandon_steps(error.what());
    } catch (...) {
      abandon_steps("unknown error");
    }
    requests_.release_stored();
    // A caller who has the last response finds statistics that show the executor idle. Tiers go on
    // writing after that.
    const bool is_idle = requests_.num_live() == 0;
    if (is_idle && (requests_.num_ended() > num_ended_at_last_stats_ ||
                    (tiers_ != nullptr && news.was_woken))) {
      record_stats({});
    }
    deliver();
    requests_.free_ended(submitted_, collected_);

    if (is_idle && news.is_closed && !requests_.awaits_store()) return;
    has_worked |= adapters_.advance();  // requests that were freed may have left it room
    const bool has_shrunk = shrink_pools();
    if ((is_idle || !has_worked) && !has_shrunk) sleep();
  }
}

// Not while a request waits, to start or for a store: it may need what has just been computed.
bool StepLoop::shrink_pools() {
  return requests_.num_queued() == 0 && !requests_.awaits_store() &&
         cache_.shrink([this](std::int32_t group, BlockId id) { runner_->give_back(group, id); });
}

// Every live request waits for something that will wake the inbox, or for a timeout.
void StepLoop::sleep() {
  std::optional<Clock::time_point> deadline = requests_.next_deadline();
  if (tiers_ != nullptr && (requests_.num_live() > 0 || requests_.awaits_store())) {
    const Clock::time_point poll = Clock::now() + KvTiers::kPollInterval;
    deadline = std::min(deadline.value_or(poll), poll);
  }
  channels_.busy_since = Channels::kIdle;
  channels_.inbox.await_news(deadline);
  iteration_start_ = Clock::now();
}

void StepLoop::obey(Command& command) {
  if (auto* arrivals = std::get_if<Arrivals>(&command)) {
    for (auto& arrival : *arrivals) {
      RequestState& request = requests_.add(std::move(arrival));
      request.spec.lora_config ? adapters_.add(request) : queue_when_guided(request);
    }
  } else if (const auto* cancel = std::get_if<Cancel>(&command)) {
    requests_.cancel(cancel->id, cancel->sequence_index);
  } else if (const auto* task = std::get_if<Task>(&command)) {
    (*task)();
  } else {
    requests_.cancel_all();
  }
}

void StepLoop::queue_when_guided(RequestState& request) {
  request.spec.guided_decoding_params ? grammars_.add(request) : requests_.queue(request);
}

// With two steps in flight, this submits step N + 1 and then waits for step N. Returns whether it
// did either.
bool StepLoop::iterate() {
  const StepId steps_before = submitted_ + collected_;
  if (requests_.num_live() > 0) {
    deliver();  // cancellations do not wait for the step
    const bool must_collect = steps_in_flight() > 0 && needs_results_of(step_with_id(submitted_));
    if (must_collect || !submit_step() || steps_in_flight() == max_steps_in_flight_) collect_step();
  }
  if (requests_.num_live() == 0) collect_step();
  return encode_images() || submitted_ + collected_ != steps_before;
}

bool StepLoop::encode_images() {
  if (!tower()) return false;
  deliver();  // tokens do not wait for the turn
  return images_.take_turn(scheduler_.contexts());
}

// Masks, drafts, beams and processors need a sequence's last token on the host. Such a sequence
// would otherwise run in every other step, which is left to happen only where there are few.
bool StepLoop::needs_results_of(const PlannedStep& in_flight) {
  return (in_flight.num_guided_draws + std::ssize(in_flight.host_draws)) * 8 >=
             std::ssize(in_flight.slices) ||
         (speculator_ != nullptr &&
          speculator_->needs_results_of(in_flight, scheduler_.most_decodes()));
}

bool StepLoop::submit_step() {
  PlannedStep& step = step_with_id(submitted_ + 1);
  scheduler_.plan(step, /*step_in_flight=*/steps_in_flight() > 0);
  if (step.slices.empty()) return false;
  channels_.inbox.set_num_dequeued(requests_.num_dequeued_sequences());
  step.started = Clock::now();
  if (speculator_ != nullptr) speculator_->add_drafts(step, steps_in_flight() > 0);
  step.has_links =
      runner_->info().draft_head || (speculator_ != nullptr && runner_->info().max_rows_ahead > 0);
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
  StepResult result = runner_->collect();
  PlannedStep& step = step_with_id(++collected_);
  steps_in_runner_ = steps_in_flight();
  const Clock::time_point began = std::max(step.started, collected_at_);
  collected_at_ = Clock::now();
  step.duration = collected_at_ - began;
  channels_.failure.set({});
  if (speculator_ != nullptr) speculator_->settle(step);

  result = host_draws_.process(step, result);
  apply_results(step, result, limits_.vocab_size, cache_, requests_);
  host_draws_.advance_beams();
  if (speculator_ != nullptr) speculator_->observe(step, result);
  if (tiers_ != nullptr) tiers_->record_step(step.stats.num_ctx_tokens, step.duration);
  masks_.advance(step);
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
  cause.insert(0, "the engine failed to run a step: ");
  channels_.failure.set(cause);
  requests_.fail_running(cause);
  record_stats({});
}

void StepLoop::record_stats(const PlannedStep& step) {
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
        .kv_tier_stats = tiers_ != nullptr ? tiers_->stats() : std::vector<KvTierStats>(),
        .spec_decoding_stats = speculator_ != nullptr ? speculator_->stats() : SpecDecodingStats(),
        .peft_cache_stats = adapters_.stats(),
    });
  }
  if (channels_.request_stats.is_enabled()) {
    channels_.request_stats.add({iteration_, requests_.request_stats(step.slices)});
  }
  ++iteration_;
  iteration_start_ = now;
  num_ended_at_last_stats_ = requests_.num_ended();
}

// Events go first: whoever has a response finds those of its blocks.
void StepLoop::deliver() {
  if (events_) channels_.kv_events.add(events_->take());
  if (requests_.outbox().empty()) return;
  channels_.inbox.set_num_dequeued(requests_.num_dequeued_sequences());
  channels_.responses.deliver(requests_.outbox());
}

}  // namespace trtstack
