#include "runtime/plan_runner.h"

#include <algorithm>
#include <iostream>
#include <stdexcept>

#include "runtime/kv_sizing.h"
#include "runtime/message.h"

namespace trtstack {
namespace {

// A prompt's logits are computed this many rows at a time, however small the batch limit.
constexpr std::int32_t kMinOutputs = 64;
constexpr std::int32_t kMaxBatchSize = 1U << 15U;
constexpr std::int32_t kMaxNumTokens = 1U << 20U;

std::int32_t checked_limit(std::string_view name, std::int32_t limit, std::int32_t most) {
  if (limit < 1 || limit > most) {
    throw std::invalid_argument(message(name, " must be from 1 to ", most, ", not ", limit));
  }
  return limit;
}

StepLimits settle_limits(const BuildLimits& built, const ExecutorConfig& config) {
  const std::int32_t max_slices = checked_limit(
      "max_batch_size", config.max_batch_size.value_or(built.max_batch_size), kMaxBatchSize);
  return {
      .max_slices = max_slices,
      .max_tokens = checked_limit(
          "max_num_tokens", config.max_num_tokens.value_or(built.max_num_tokens), kMaxNumTokens),
      .max_outputs = std::max(max_slices, kMinOutputs),
      .max_seq_len = checked_limit("max_seq_len", config.max_seq_len.value_or(built.max_seq_len),
                                   built.max_positions),
      .tokens_per_block = built.tokens_per_block};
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

}  // namespace

// The public constructor delegates here, so that the destructor runs if its body throws.
PlanRunner::PlanRunner(Engine engine, const ExecutorConfig& config)
    : engine_(std::move(engine)),
      limits_(settle_limits(engine_.limits, config)),
      group_(static_cast<int>(engine_.plans.size())),
      threads_(group_),
      ranks_(engine_.plans.size()),
      block_access_(engine_, ranks_, info_),
      profiler_(config.profiler) {}

PlanRunner::PlanRunner(Engine engine, std::vector<std::unique_ptr<Device>> devices,
                       const ExecutorConfig& config)
    : PlanRunner(std::move(engine), config) {
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    ranks_[rank] =
        std::make_unique<Rank>(engine_.plans[rank], limits_, std::move(devices.at(rank)));
  }
  threads_.run([this](int rank) { ranks_[rank]->load(engine_, group_); });
  if (profiler_) begin_profiling();
  const Plan& plan = engine_.plans.front();
  const std::vector<std::int32_t> pool_sizes = choose_pool_sizes(config.kv_cache_config);
  info_ = {.vocab_size = plan.vocab_size,
           .tokens_per_block = limits_.tokens_per_block,
           .max_slices = limits_.max_slices,
           .max_tokens = limits_.max_tokens,
           .max_outputs = limits_.max_outputs,
           .max_block_copies = limits_.max_slices * static_cast<std::int32_t>(pool_sizes.size()),
           .max_steps_in_flight = ranks_.front()->device().max_steps_in_flight()};
  for (std::size_t group = 0; group < pool_sizes.size(); ++group) {
    info_.kv_pools.push_back({pool_sizes[group], plan.kv_groups[group].window});
  }
  info_.max_seq_len = choose_max_seq_len(config);
  threads_.run([&](int rank) { ranks_[rank]->place_kv_pools(pool_sizes); });
}

// NOLINTNEXTLINE(bugprone-exception-escape): run() passes on only what its job throws
PlanRunner::~PlanRunner() {
  threads_.run([this](int rank) { ranks_[rank].reset(); });
}

MemoryUsage PlanRunner::memory_usage() const {
  MemoryUsage total;
  for (const auto& rank : ranks_) {
    const MemoryUsage usage = rank->device().memory_usage();
    total = {total.gpu + usage.gpu, total.cpu + usage.cpu, total.pinned + usage.pinned};
  }
  return total;
}

void PlanRunner::submit(const Batch& batch) {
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
  return result;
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

// A block id means the same on every rank, so the rank with the least room decides.
std::vector<std::int32_t> PlanRunner::choose_pool_sizes(const KvCacheConfig& config) {
  std::vector<KvBudget> budgets(ranks_.size());
  threads_.run([&](int rank) {
    const Device& device = ranks_[rank]->device();
    budgets[rank] = {.pools = pool_demands(engine_.plans[rank].kv_groups, limits_),
                     .tokens_per_block = limits_.tokens_per_block,
                     .max_seq_len = limits_.max_seq_len,
                     .free_bytes = device.free_memory(),
                     .default_bytes = device.default_kv_bytes()};
  });
  std::int32_t blocks = kMaxKvBlocks;
  for (const Plan& plan : engine_.plans) {
    if (plan.tensorrt) blocks = std::min(blocks, plan.tensorrt->max_kv_blocks);
  }
  for (const KvBudget& budget : budgets) blocks = std::min(blocks, count_kv_blocks(config, budget));
  std::vector<std::int32_t> sizes;
  for (const PoolDemand& pool : budgets.front().pools) {
    sizes.push_back(std::min(blocks, pool.most_blocks));
  }
  return sizes;
}

std::int32_t PlanRunner::choose_max_seq_len(const ExecutorConfig& config) const {
  std::int32_t capacity = limits_.max_seq_len;
  for (const KvPoolInfo& pool : info_.kv_pools) {
    if (pool.window && pool.num_blocks >= windowed_blocks(*pool.window, 1, limits_)) continue;
    capacity = std::min(capacity, pool.num_blocks * limits_.tokens_per_block);
  }
  if (capacity == limits_.max_seq_len) return capacity;
  if (config.max_seq_len) {
    throw std::invalid_argument(message("max_seq_len is ", limits_.max_seq_len,
                                        ", but the KV cache holds only ", capacity,
                                        " tokens. Lower it, or give the cache more memory."));
  }
  // Whoever asked for a pool of this many tokens needs no telling.
  const std::optional<std::int64_t>& asked = config.kv_cache_config.max_tokens;
  if (!asked || *asked > capacity) {
    std::cerr << "trtstack: the KV cache has room for " << capacity
              << " tokens, so max_seq_len is lowered from " << limits_.max_seq_len << " to that\n";
  }
  return capacity;
}

}  // namespace trtstack
