#include "runtime/ranks/plan_runner.h"

#include <iostream>

#include "runtime/ranks/state_sizing.h"
#include "runtime/ranks/step_sizing.h"

namespace trtstack {
namespace {

// Whoever asked for a pool of this many tokens needs no telling.
void tell_of_shorter_context(const ExecutorConfig& config, std::int32_t from, std::int32_t to) {
  const std::optional<std::int64_t>& asked = config.kv_cache_config.max_tokens;
  if (to == from || (asked && *asked <= to)) return;
  std::cerr << "trtstack: the KV cache has room for " << to
            << " tokens, so max_seq_len is lowered from " << from << " to that\n";
}

std::optional<DraftHeadInfo> draft_head_of(const Plan& plan, const StepLimits& limits) {
  if (!plan.draft_head) return std::nullopt;
  const std::optional<GuessBlock>& block = plan.draft_head->block;
  const std::int32_t rows = std::min(limits.max_tokens, limits.max_outputs);
  if (!block) return DraftHeadInfo{rows, kMaxDraftLength};
  return DraftHeadInfo{rows / block->size, std::min(block->size - 1, kMaxDraftLength), block->size};
}

StepProfile shape_of(const Batch& batch) {
  StepProfile step{.num_outputs = static_cast<std::int32_t>(batch.output_rows.size()),
                   .num_samples = static_cast<std::int32_t>(batch.samples.size())};
  step.slices.reserve(batch.slices.size());
  for (const SequenceSlice& slice : batch.slices) {
    step.slices.emplace_back(slice.start_position, slice.num_tokens);
  }
  return step;
}

PoolingInfo pooling_of(const Plan& plan) {
  const auto* first = std::get_if<EmbeddingOp>(&plan.operations.front().op);
  const bool marks_pairs = first != nullptr && first->second_text_bias;
  return {plan.logits_width, marks_pairs ? EmbeddingOp::kSecondText : 0};
}

}  // namespace

// The public constructor delegates here, so that the destructor runs if its body throws.
PlanRunner::PlanRunner(Engine engine, const ExecutorConfig& config)
    : engine_(std::move(engine)),
      watch_(engine_),
      group_(static_cast<int>(engine_.plans.size())),
      threads_(group_),
      ranks_(engine_.plans.size()),
      block_access_(engine_, ranks_, info_),
      adapter_pools_(engine_, ranks_, threads_),
      profiler_(config.profiler) {}

PlanRunner::PlanRunner(Engine engine, std::vector<std::unique_ptr<Device>> devices,
                       const ExecutorConfig& config)
    : PlanRunner(std::move(engine), config) {
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    ranks_[rank] =
        std::make_unique<Rank>(engine_.plans[rank], limits_, std::move(devices.at(rank)));
  }
  limits_ = choose_step_limits(engine_, config, survey_ranks());
  threads_.run([this](int rank) { ranks_[rank]->load(engine_, group_); });
  if (engine_.plans.front().vision != nullptr && devices.size() > ranks_.size()) {
    tower_ = std::make_unique<TowerRunner>(engine_, limits_, ranks_.front()->constants(),
                                           std::move(devices.back()));
  }
  if (profiler_) begin_profiling();
  adapter_pools_.set_aside(config.peft_cache_config);
  const Plan& plan = engine_.plans.front();
  std::vector<KvRoom> rooms = measure_ranks();
  const StatePoolInfo states = take_state_pool(engine_, config.kv_cache_config, limits_, rooms);
  const KvSizes kv = size_kv_pools(engine_, config, limits_, rooms);
  tell_of_shorter_context(config, limits_.max_seq_len, kv.max_seq_len);
  info_ = {.vocab_size = plan.vocab_size,
           .tokens_per_block = limits_.tokens_per_block,
           .max_seq_len = kv.max_seq_len,
           .max_slices = limits_.max_slices,
           .max_tokens = limits_.max_tokens,
           .max_outputs = limits_.max_outputs,
           .max_block_copies = limits_.max_slices * static_cast<std::int32_t>(kv.blocks.size()),
           .max_steps_in_flight = ranks_.front()->device().max_steps_in_flight(),
           .state_pool = states,
           .max_rows_ahead = ranks_.front()->device().max_rows_ahead(),
           .draft_head = draft_head_of(plan, limits_)};
  if (plan.outputs.pooled) info_.pooling = pooling_of(plan);
  if (tower_) info_.tower = tower_->info();
  if (plan.max_short_length) info_.max_short_length = *plan.max_short_length;
  for (std::size_t group = 0; group < kv.blocks.size(); ++group) {
    info_.kv_pools.push_back({kv.blocks[group], plan.kv_groups[group].window, kv.kept_blocks[group],
                              std::min(plan.kv_groups[group].lookahead, limits_.max_tokens)});
  }
  threads_.run([&](int rank) { ranks_[rank]->place_pools(kv.blocks, states); });
  watch_->check_after_reading();
  if (plan.target != "cpu") watch_.reset();  // a GPU has its own copy
}

// NOLINTNEXTLINE(bugprone-exception-escape): run() passes on only what its job throws
PlanRunner::~PlanRunner() {
  tower_.reset();
  threads_.run([this](int rank) { ranks_[rank].reset(); });
}

MemoryUsage PlanRunner::memory_usage() const {
  MemoryUsage total = tower_ ? tower_->memory_usage() : MemoryUsage();
  for (const auto& rank : ranks_) {
    const MemoryUsage usage = rank->device().memory_usage();
    total = {total.gpu + usage.gpu, total.cpu + usage.cpu, total.pinned + usage.pinned};
  }
  return total;
}

void PlanRunner::give_back(std::int32_t group, BlockId block) {
  for (const auto& rank : ranks_) rank->device().give_back(group, block);
}

void PlanRunner::submit(const Batch& batch) {
  if (watch_) watch_->check_before_reading();
  run_in_step([&](int rank) { ranks_[rank]->submit(batch); });
  if (profiler_) profiled_steps_.push_back(shape_of(batch));
}

StepResult PlanRunner::collect() {
  StepResult result;
  run_in_step([&](int rank) {
    const StepResult own = ranks_[rank]->device().collect();
    if (rank == 0) result = own;
  });
  if (profiler_) {
    StepProfile& step = profiled_steps_.front();
    for (const auto& rank : ranks_) step.times.push_back(rank->device().step_times());
    profiler_->record(std::move(step));
    profiled_steps_.pop_front();
  }
  if (watch_) watch_->check_after_reading();
  return result;
}

std::optional<std::vector<float>> PlanRunner::encode_image(double& turn) {
  if (watch_) watch_->check_before_reading();
  std::optional<std::vector<float>> features = tower_->advance(turn);
  if (watch_) watch_->check_after_reading();
  return features;
}

void PlanRunner::begin_profiling() {
  std::vector<Ceilings> ceilings(ranks_.size());
  threads_.run([&](int rank) { ceilings[rank] = ranks_[rank]->device().begin_profiling(); });
  profiler_->set_ceilings(std::move(ceilings));
}

void PlanRunner::run_in_step(const RankThreads::Job& job) {
  try {
    threads_.run(job);
  } catch (...) {
    profiled_steps_.clear();  // a failure ends every step in flight
    throw;
  }
}

std::vector<StepRoom> PlanRunner::survey_ranks() {
  std::vector<std::optional<StepRoom>> answers(ranks_.size());
  threads_.run(
      [&](int rank) { answers[rank] = ranks_[rank]->device().survey(engine_.plans, rank); });
  std::vector<StepRoom> rooms;
  for (const std::optional<StepRoom>& answer : answers) {
    if (answer) rooms.push_back(*answer);
  }
  return rooms;
}

std::vector<KvRoom> PlanRunner::measure_ranks() {
  std::vector<KvRoom> rooms(ranks_.size());
  threads_.run([&](int rank) {
    const Device& device = ranks_[rank]->device();
    rooms[rank] = {.free_bytes = device.free_memory(),
                   .default_bytes = device.default_kv_bytes(),
                   .grows_on_use = device.kv_grows_on_use()};
  });
  return rooms;
}

}  // namespace trtstack
