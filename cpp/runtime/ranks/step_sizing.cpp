#include "runtime/ranks/step_sizing.h"

#include <algorithm>
#include <stdexcept>

#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

// A prompt's logits are computed this many rows at a time, however small the batch limit.
constexpr std::int32_t kMinOutputs = 64;
constexpr std::int32_t kMinDefaultTokens = 512;  // fewer would leave the tensor cores waiting
constexpr std::int32_t kMaxBatchSize = 1U << 15U;
constexpr std::int32_t kMaxNumTokens = 1U << 20U;
// A default may take one part in this many of what the weights leave.
constexpr std::size_t kBatchPart = 32;
constexpr std::size_t kTokensPart = 16;

std::int32_t checked_limit(std::string_view name, std::int32_t limit, std::int32_t most) {
  if (limit < 1 || limit > most) {
    throw std::invalid_argument(message(name, " must be from 1 to ", most, ", not ", limit));
  }
  return limit;
}

std::size_t bytes_per_row(const Plan& plan, const StepRoom& room) {
  return plan.arena_bytes_per_row + room.bytes_per_row;
}

std::size_t bytes_per_output(const Engine& engine, const StepRoom& room) {
  return sizeof(float) * widest_logits(engine.plans) + room.bytes_per_output;
}

std::int32_t halved_to_fit(std::int32_t count, std::int32_t least, std::size_t bytes_each,
                           std::size_t bytes) {
  while (count / 2 >= least && bytes_each > bytes / count) count /= 2;
  return count;
}

}  // namespace

std::size_t arena_rows(const StepLimits& limits) {
  return round_up<std::size_t>(std::max(limits.max_tokens, limits.max_outputs), kAlignment);
}

StepLimits tower_limits(const Tower& tower, const StepLimits& decoder_limits) {
  const std::int32_t patches = tower.max_tokens * tower.patches_per_token();
  return {.max_slices = 1,
          .max_tokens = patches,
          .max_outputs = tower.max_tokens,
          .max_seq_len = patches,
          .tokens_per_block = decoder_limits.tokens_per_block};
}

std::size_t step_bytes(const Engine& engine, int rank, const StepRoom& room,
                       const StepLimits& limits) {
  return arena_rows(limits) * bytes_per_row(engine.plans[rank], room) +
         limits.max_outputs * bytes_per_output(engine, room);
}

StepLimits choose_step_limits(const Engine& engine, const ExecutorConfig& config,
                              std::span<const StepRoom> rooms) {
  const BuildLimits& built = engine.limits;
  std::int32_t slices = checked_limit(
      "max_batch_size", config.max_batch_size.value_or(built.max_batch_size), kMaxBatchSize);
  std::int32_t tokens = checked_limit(
      "max_num_tokens", config.max_num_tokens.value_or(built.max_num_tokens), kMaxNumTokens);
  const bool chooses_slices = !config.max_batch_size && !built.given.max_batch_size;
  const bool chooses_tokens = !config.max_num_tokens && !built.given.max_num_tokens;

  // Tokens that must be in one step, each of which may want its logits.
  const std::int32_t together = lookahead_of(engine.plans.front());
  for (std::size_t rank = 0; rank < rooms.size(); ++rank) {
    const StepRoom& room = rooms[rank];
    const std::size_t left =
        room.free_bytes - std::min(room.free_bytes, engine.files[rank].constants.size());
    if (chooses_slices) {
      slices =
          halved_to_fit(slices, kMinOutputs, bytes_per_output(engine, room), left / kBatchPart);
    }
    // Without chunking, fewer tokens would refuse prompts on one card that another takes.
    if (chooses_tokens && config.enable_chunked_context && !engine.plans[rank].kv_groups.empty()) {
      tokens = halved_to_fit(tokens, std::max(kMinDefaultTokens, together),
                             bytes_per_row(engine.plans[rank], room), left / kTokensPart);
    }
  }
  // Each sequence needs a token of the step.
  if (chooses_tokens) {
    tokens = std::max(tokens, slices);
  } else if (chooses_slices) {
    slices = std::min(slices, tokens);
  }
  return {.max_slices = slices,
          .max_tokens = tokens,
          .max_outputs = std::max({slices, kMinOutputs, std::min(together, tokens)}),
          .max_seq_len = checked_limit(
              "max_seq_len", config.max_seq_len.value_or(built.max_seq_len), built.max_positions),
          .tokens_per_block = built.tokens_per_block};
}

}  // namespace trtstack
