#include "trtstack/pooler.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "runtime/runner.h"
#include "support/arithmetic.h"
#include "support/message.h"

namespace trtstack {
namespace {

// Every group gives a text the same ids.
std::int32_t common_blocks(const RunnerInfo& info) {
  std::int32_t blocks = std::numeric_limits<std::int32_t>::max() / info.tokens_per_block;
  for (const KvPoolInfo& pool : info.kv_pools) blocks = std::min(blocks, pool.num_blocks);
  return blocks;
}

void check_text(const PooledText& text, const ExecutorLimits& limits) {
  const auto refuse_unless = [](bool holds, const auto&... fault) {
    if (!holds) throw std::invalid_argument(message(fault...));
  };
  const auto length = std::ssize(text.tokens);
  refuse_unless(length >= 1 && length <= limits.max_seq_len, "a text has ", length,
                " tokens, not from 1 to max_seq_len, ", limits.max_seq_len);
  const auto [lowest, highest] = std::ranges::minmax(text.tokens);
  refuse_unless(lowest >= 0 && highest < limits.vocab_size,
                "a text has a token id outside the vocabulary of ", limits.vocab_size);
  refuse_unless(text.pooled >= 0 && text.pooled < length, "'pooled' lies outside its text");
}

// Fills steps with texts in order, and gathers their rows. Only a decoder's texts are ever cut.
class TextPacker {
 public:
  TextPacker(Runner& runner, const std::atomic<bool>& stopped, std::atomic<std::int64_t>& num_steps)
      : runner_(runner), info_(runner.info()), stopped_(stopped), num_steps_(num_steps) {
    batch_.block_tables.resize(info_.kv_pools.size());
  }

  void add(const PooledText& text) {
    const auto length = static_cast<std::int32_t>(text.tokens.size());
    const bool is_encoder = info_.kv_pools.empty();
    if (is_encoder && length > room()) submit();
    const BlockId first_block = is_encoder ? 0 : take_blocks(length);
    // A causal model's row does not depend on what follows it.
    const std::int32_t end = is_encoder ? length : text.pooled + 1;
    for (std::int32_t start = 0; start < end;) {
      if (room() == 0) submit();
      const std::int32_t count = std::min(end - start, room());
      add_slice(text, start, count, first_block);
      start += count;
    }
  }

  std::vector<float> finish() {
    drain();
    return std::move(rows_);
  }

 private:
  std::int32_t room() const {
    if (std::ssize(batch_.slices) == info_.max_slices) return 0;
    return info_.max_tokens - static_cast<std::int32_t>(batch_.tokens.size());
  }

  // Blocks are handed out in order, and start over once no step names any.
  BlockId take_blocks(std::int32_t length) {
    const std::int32_t count = ceil_div(length, info_.tokens_per_block);
    if (count > common_blocks(info_) - next_block_) {
      drain();
      next_block_ = 0;
    }
    return std::exchange(next_block_, next_block_ + count);
  }

  void add_slice(const PooledText& text, std::int32_t start, std::int32_t count, BlockId first) {
    SequenceSlice slice{.first_token = static_cast<std::int32_t>(batch_.tokens.size()),
                        .num_tokens = count,
                        .start_position = start,
                        .is_long = std::ssize(text.tokens) > info_.max_short_length};
    for (std::vector<BlockId>& table : batch_.block_tables) {
      slice.first_block = static_cast<std::int32_t>(table.size());
      const std::int32_t blocks = ceil_div(start + count, info_.tokens_per_block);
      for (std::int32_t block = 0; block < blocks; ++block) table.push_back(first + block);
    }
    batch_.slices.push_back(slice);
    const std::int32_t second = text.second_text.value_or(start + count);
    for (std::int32_t at = start; at < start + count; ++at) {
      batch_.tokens.push_back(text.tokens[at] + (at < second ? 0 : info_.pooling->second_text_bit));
    }
    if (text.pooled >= start + count) return;
    batch_.returned_logits.push_back(static_cast<std::int32_t>(batch_.output_rows.size()));
    batch_.output_rows.push_back(slice.first_token + text.pooled - start);
  }

  void submit() {
    if (batch_.tokens.empty()) return;
    if (stopped_) {
      while (in_flight_ > 0) collect();
      throw std::runtime_error("the engine has been closed");
    }
    runner_.submit(batch_);
    batch_.clear();
    if (++in_flight_ == info_.max_steps_in_flight) collect();
  }

  void collect() {
    const std::span<const float> rows = runner_.collect().logits;
    rows_.insert(rows_.end(), rows.begin(), rows.end());
    --in_flight_;
    ++num_steps_;
  }

  void drain() {
    submit();
    while (in_flight_ > 0) collect();
  }

  Runner& runner_;
  const RunnerInfo& info_;
  const std::atomic<bool>& stopped_;
  std::atomic<std::int64_t>& num_steps_;
  Batch batch_;
  std::int32_t in_flight_ = 0;
  BlockId next_block_ = 0;
  std::vector<float> rows_;
};

}  // namespace

Pooler::Pooler(std::unique_ptr<Runner> runner) : runner_(std::move(runner)) {
  if (runner_ == nullptr || !runner_->info().pooling) {
    throw std::invalid_argument("the engine generates text: it can neither embed nor score");
  }
  const RunnerInfo& info = runner_->info();
  const std::int32_t longest =
      info.kv_pools.empty() ? info.max_tokens : common_blocks(info) * info.tokens_per_block;
  limits_ = {.vocab_size = info.vocab_size,
             .max_seq_len = std::min(info.max_seq_len, longest),
             .max_batch_size = info.max_slices,
             .max_num_tokens = info.max_tokens};
}

Pooler::~Pooler() = default;

std::int32_t Pooler::width() const { return runner_->info().pooling->width; }

std::vector<float> Pooler::run(std::span<const PooledText> texts) {
  for (const PooledText& text : texts) check_text(text, limits_);
  TextPacker packer(*runner_, stopped_, num_steps_);
  for (const PooledText& text : texts) packer.add(text);
  return packer.finish();
}

}  // namespace trtstack
