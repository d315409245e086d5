#include "backends/tuning/trial_steps.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "support/arithmetic.h"

namespace trtstack::tuning {
namespace {

constexpr int kPromptTokens = 1024;  // and the context of a decode step
constexpr int kSliceTokens = 2048;
constexpr int kLongContext = 16'640;  // past where attention's segments last change length
constexpr int kPrefillOutputs = 64;

}  // namespace

TrialSteps::TrialSteps(RunnerInfo info) : info_(std::move(info)) {
  int blocks = 2 * info_.max_tokens + kPromptTokens;  // no step needs more
  for (const KvPoolInfo& pool : info_.kv_pools) blocks = std::min(blocks, pool.num_blocks);
  prompt_blocks_ =
      std::min(std::min(kPromptTokens, info_.max_seq_len) / info_.tokens_per_block, blocks / 2);
  free_blocks_ = blocks - prompt_blocks_;
  if (free_blocks_ < 1) throw std::runtime_error("the KV cache has no room for a step");
}

std::vector<Batch> TrialSteps::prompt() const {
  std::vector<Batch> batches;
  const int length = prompt_blocks_ * info_.tokens_per_block;
  for (int done = 0; done < length; done += info_.max_tokens) {
    const int tokens = std::min(info_.max_tokens, length - done);
    std::vector<BlockId> blocks(ceil_div(done + tokens, info_.tokens_per_block));
    std::iota(blocks.begin(), blocks.end(), 0);
    add_slice(batches.emplace_back(), done, tokens, blocks);
    draw_tokens(batches.back(), done + 2);
  }
  return batches;
}

int TrialSteps::most_rows(StepKind kind) const {
  if (kind == StepKind::kDecode) {
    return std::min({info_.max_slices, info_.max_tokens, free_blocks_});
  }
  const int slice = std::min(info_.max_seq_len, kSliceTokens);
  const int slices =
      std::min(info_.max_slices, free_blocks_ / ceil_div(slice, info_.tokens_per_block));
  const int in_one_slice = std::min(info_.max_seq_len, free_blocks_ * info_.tokens_per_block);
  const bool is_cut = kind == StepKind::kPrefill && slices > 0;
  return std::min(info_.max_tokens, is_cut ? slices * slice : in_one_slice);
}

Batch TrialSteps::make(StepKind kind, int rows, std::uint64_t seed) const {
  if (rows < 1 || rows > most_rows(kind)) throw std::invalid_argument("no step has so many rows");
  int slice = std::min(info_.max_seq_len, kSliceTokens);
  int context = 0;
  if (kind != StepKind::kPrefill) {
    slice = kind == StepKind::kDecode ? 1 : rows;
    const int wanted = kind == StepKind::kDecode ? kPromptTokens : kLongContext;
    if (prompt_blocks_ > 0) context = whole_blocks(std::min(wanted, info_.max_seq_len - slice));
  }
  Batch batch;
  BlockId next = prompt_blocks_;
  for (int done = 0; done < rows; done += slice) {
    const int tokens = std::min(slice, rows - done);
    std::vector<BlockId> blocks(ceil_div(context + tokens, info_.tokens_per_block));
    for (int i = 0; i < std::ssize(blocks); ++i) {
      blocks[i] = i * info_.tokens_per_block < context ? i % prompt_blocks_ : next++;
    }
    add_slice(batch, context, tokens, blocks);
  }
  draw_tokens(batch, seed);
  batch.output_rows = spread_over(rows, kind == StepKind::kDecode ? rows : kPrefillOutputs);
  return batch;
}

void TrialSteps::add_slice(Batch& batch, int position, int tokens,
                           const std::vector<BlockId>& blocks) const {
  batch.block_tables.resize(info_.kv_pools.size());
  const std::size_t first_block = info_.kv_pools.empty() ? 0 : batch.block_tables.front().size();
  batch.slices.push_back({static_cast<std::int32_t>(batch.tokens.size()), tokens, position,
                          static_cast<std::int32_t>(first_block),
                          position + tokens > info_.max_short_length});
  // A GPU takes a run that keeps no state, as it does for padding.
  if (info_.state_pool.size() > 0)
    batch.state_runs.push_back({batch.slices.back().first_token, tokens});
  batch.tokens.resize(batch.tokens.size() + tokens);
  for (auto& table : batch.block_tables) table.insert(table.end(), blocks.begin(), blocks.end());
}

void TrialSteps::draw_tokens(Batch& batch, std::uint64_t seed) const {
  for (std::int32_t& token : batch.tokens) {
    seed = mix_bits(seed);
    token = static_cast<std::int32_t>(seed % info_.vocab_size);
  }
}

std::vector<std::int32_t> spread_over(int count, int most) {
  std::vector<std::int32_t> picks(std::min(count, most));
  for (std::int64_t i = 0; i < std::ssize(picks); ++i) {
    picks[i] = static_cast<std::int32_t>((i + 1) * count / std::ssize(picks) - 1);
  }
  return picks;
}

}  // namespace trtstack::tuning
