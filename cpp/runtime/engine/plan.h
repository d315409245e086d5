// A compiled model: fused operations over arena offsets and packed weights.
// docs/internals/engine-format.md describes how it is stored.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/draft_head.h"
#include "runtime/engine/operation.h"
#include "runtime/engine/tower.h"

namespace trtstack {

// What a tensorrt plan has in place of operations. Its limits cannot be raised without a rebuild.
struct TensorRtEngine {
  Constant serialized;
  // It runs only where these three are the same.
  std::string flavour;  // "tensorrt" or "tensorrt_rtx"
  std::string version;
  std::int32_t sm = 0;
  std::string rebuild_command;

  DataType dtype = DataType::kFloat16;
  std::int32_t num_heads = 0;
  std::int32_t max_batch_size = 0;
  std::int32_t max_num_tokens = 0;
  std::int32_t max_seq_len = 0;
  std::int32_t max_kv_blocks = 0;  // not counting the null block

  static void fields(auto& engine, auto&& field) {
    field("serialized", engine.serialized);
    field("flavour", engine.flavour);
    field("version", engine.version);
    field("sm", engine.sm);
    field("rebuild_command", engine.rebuild_command);
    field("dtype", engine.dtype);
    field("num_heads", engine.num_heads);
    field("max_batch_size", engine.max_batch_size);
    field("max_num_tokens", engine.max_num_tokens);
    field("max_seq_len", engine.max_seq_len);
    field("max_kv_blocks", engine.max_kv_blocks);
    field("profiles", kDescriptive);
  }
};

// What a step can give a plan: see Batch.
enum class PlanInput : std::uint8_t { kInputIds, kPositions, kOutputRows };
constexpr auto names_of(PlanInput /*tag*/) {
  return std::array{"input_ids", "positions", "output_rows"};
}

// What a step can take from a plan. Each is the name of a value, or of a TensorRT engine's tensor.
struct PlanOutputs {
  std::string logits = "logits";
  // In their place, for an engine that embeds or scores: it lies where they would, and is returned
  // as they are.
  std::optional<std::string> pooled;

  static void fields(auto& outputs, auto&& field) {
    field("logits", outputs.logits, kDefaulted);
    field("pooled", outputs.pooled);
  }
};

struct Plan {
  std::string target;
  std::int32_t vocab_size = 0;
  std::int32_t rank = 0;
  std::int32_t world_size = 1;
  // This rank's logits are float32 [outputs, logits_width]: those of num_logits tokens from
  // first_logit on, then padding. The ranks' ranges, in order, make up the vocabulary.
  std::int32_t first_logit = 0;
  std::int32_t num_logits = 0;
  std::int32_t logits_width = 0;
  std::size_t arena_bytes_per_row = 0;
  // LongRoPE: every token of a longer sequence turns by Rope::long_inverse_frequencies.
  std::optional<std::int32_t> max_short_length;
  std::vector<KvGroup> kv_groups;
  std::vector<Operation> operations;
  std::optional<TensorRtEngine> tensorrt;  // for that target, and no other
  std::vector<PlanInput> inputs;           // version 1 lists none
  PlanOutputs outputs;
  std::optional<DraftHead> draft_head;
  std::size_t state_bytes = 0;   // of a slot of recurrent state, in which operations have parts
  std::int32_t image_width = 0;  // of a row of Batch::image_runs
  std::shared_ptr<const Plan> vision;  // rank 0's second program, which makes those rows
  // Of that program. Side by side, its float32 `features` are an image's rows.
  std::optional<Tower> tower;
  std::vector<Value> features;

  // Of a row of StepResult::logits.
  std::int32_t returned_width() const { return outputs.pooled ? logits_width : vocab_size; }
};

inline bool has_rope_axes(const Plan& plan) {
  bool found = false;
  for_each_field<Rope>(plan.operations,
                       [&](const Rope& rope, FieldUse /*use*/) { found |= !rope.axes.empty(); });
  return found;
}

inline std::int32_t lookahead_of(const Plan& plan) {
  std::int32_t most = 0;
  for (const KvGroup& group : plan.kv_groups) most = std::max(most, group.lookahead);
  return most;
}

// Of a list with an entry for each of the plan's operations, those of the model itself.
template <class T>
std::span<const T> model_part_of(const Plan& plan, std::span<const T> all) {
  return plan.draft_head ? all.first(plan.draft_head->first_operation) : all;
}

// Likewise, those of its draft head's first pass.
template <class T>
std::span<const T> first_pass_of(const Plan& plan, std::span<const T> all) {
  const DraftHead& head = *plan.draft_head;
  return (head.block ? all.first(head.block->first_operation) : all).subspan(head.first_operation);
}

// What an attention of a draft head has to do beside writing to the cache.
enum class DraftAttention : std::uint8_t {
  kNotOfHead,
  kCausal,
  kCausalForOutputs,  // the last: in a pass with no outputs, nothing reads its result
  kOnlyWrites,
  kWithinBlock,  // each token sees to its slice's end
};

inline DraftAttention draft_attention_of(const Plan& plan, std::size_t operation) {
  const auto index = static_cast<std::int32_t>(operation);
  if (!plan.draft_head || index < plan.draft_head->first_operation)
    return DraftAttention::kNotOfHead;
  if (const auto& block = plan.draft_head->block) {
    return index < block->first_operation ? DraftAttention::kOnlyWrites
                                          : DraftAttention::kWithinBlock;
  }
  for (const Operation& later : std::span(plan.operations).subspan(operation + 1)) {
    if (std::holds_alternative<AttentionOp>(later.op) ||
        std::holds_alternative<LatentAttentionOp>(later.op)) {
      return DraftAttention::kCausal;
    }
  }
  return DraftAttention::kCausalForOutputs;
}

inline bool only_writes(DraftAttention kind, std::size_t num_outputs) {
  return kind == DraftAttention::kOnlyWrites ||
         (kind == DraftAttention::kCausalForOutputs && num_outputs == 0);
}

}  // namespace trtstack
