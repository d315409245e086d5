#include "runtime/plan_runner.h"

#include <algorithm>
#include <iostream>
#include <stdexcept>

#include "runtime/arithmetic.h"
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

}  // namespace

PlanRunner::PlanRunner(Engine engine, std::unique_ptr<Device> device, const ExecutorConfig& config)
    : engine_(std::move(engine)),
      limits_(settle_limits(engine_.limits, config)),
      device_(std::move(device)) {
  memory_.constants = device_->load_constants(engine_.constants);
  place_activations();
  place_kv_pools(0);
  kernels_ = device_->bind(engine_.plan, limits_, memory_);
  device_->warm_up(kernels_);  // so that what it takes is not counted as free

  const std::int32_t num_blocks = choose_num_blocks(config.kv_cache_config);
  const auto num_groups = static_cast<std::int32_t>(engine_.plan.kv_groups.size());
  info_ = {.vocab_size = engine_.plan.vocab_size,
           .tokens_per_block = limits_.tokens_per_block,
           .max_seq_len = choose_max_seq_len(num_blocks, config),
           .max_slices = limits_.max_slices,
           .max_tokens = limits_.max_tokens,
           .max_outputs = limits_.max_outputs,
           .max_block_copies = limits_.max_slices * num_groups,
           .max_steps_in_flight = device_->max_steps_in_flight()};
  for (const KvGroup& group : engine_.plan.kv_groups) {
    info_.kv_pools.push_back({num_blocks, group.window});
  }
  place_kv_pools(num_blocks);
  device_->warm_up(kernels_);
}

void PlanRunner::place_activations() {
  const Plan& plan = engine_.plan;
  memory_.arena_rows =
      round_up<std::size_t>(std::max(limits_.max_tokens, limits_.max_outputs), kAlignment);
  arena_ = device_->allocate(memory_.arena_rows * plan.arena_bytes_per_row,
                             "activations (lower max_num_tokens)");
  logits_ = device_->allocate(sizeof(float) * limits_.max_outputs * plan.logits_width,
                              "logits (lower max_batch_size)");
  memory_.arena = arena_.get();
  memory_.logits = reinterpret_cast<float*>(logits_.get());
}

void PlanRunner::place_kv_pools(std::int32_t num_blocks) {
  kv_pools_.clear();
  memory_.kv_pools.clear();
  for (const KvGroup& group : engine_.plan.kv_groups) {
    kv_pools_.push_back(
        device_->allocate(group.bytes_per_token() * limits_.tokens_per_block * (num_blocks + 1),
                          "the KV cache (lower free_gpu_memory_fraction)"));
    memory_.kv_pools.push_back({kv_pools_.back().get(), num_blocks});
  }
}

std::int32_t PlanRunner::choose_num_blocks(const KvCacheConfig& config) const {
  KvBudget budget{.tokens_per_block = limits_.tokens_per_block,
                  .max_seq_len = limits_.max_seq_len,
                  .free_bytes = device_->free_memory(),
                  .default_bytes = device_->default_kv_bytes()};
  for (const KvGroup& group : engine_.plan.kv_groups) {
    budget.bytes_per_block += group.bytes_per_token() * limits_.tokens_per_block;
  }
  const std::int32_t blocks = count_kv_blocks(config, budget);
  const auto& tensorrt = engine_.plan.tensorrt;
  return tensorrt ? std::min(blocks, tensorrt->max_kv_blocks) : blocks;
}

std::int32_t PlanRunner::choose_max_seq_len(std::int32_t num_blocks,
                                            const ExecutorConfig& config) const {
  const std::int32_t capacity = num_blocks * limits_.tokens_per_block;
  if (capacity >= limits_.max_seq_len) return limits_.max_seq_len;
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
