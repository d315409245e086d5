#include "fake_runner.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "fake_model.h"
#include "support/arithmetic.h"

namespace trtstack::testing {
namespace {

constexpr std::uint64_t kUnwritten = 0xBAD;

// The exception alone would go unseen, from a draft runner.
void enforce(bool holds, const char* rule) {
  if (holds) return;
  const std::string error = std::string("broken rule: ") + rule;
  FAIL_CHECK(error);
  throw std::logic_error(error);
}

template <typename Values>
bool is_index(std::int32_t index, const Values& values) {
  return index >= 0 && index < std::ssize(values);
}

std::int32_t end_of(const SequenceSlice& slice) { return slice.start_position + slice.num_tokens; }

// With links, it may reach past the slice's end.
std::span<const BlockId> table_of(const Batch& batch, const SequenceSlice& slice,
                                  std::size_t group) {
  const std::span<const BlockId> all = batch.block_tables[group];
  const std::size_t end = &slice == &batch.slices.back() ? all.size() : (&slice + 1)->first_block;
  return all.first(end).subspan(slice.first_block);
}

// Whether its sequence has a slice in the step before, which may have had slots to spare.
bool may_follow_spare_slots(const Batch& batch, const SequenceSlice& slice) {
  return !batch.links.empty() && (batch.links[&slice - batch.slices.data()].previous != kNone ||
                                  std::ranges::count(batch.forwarded_tokens, slice.first_token,
                                                     &ForwardedToken::token) > 0);
}

std::vector<TokenAdjustment> adjustments_of(const Batch& batch, const SampleSpec& spec) {
  std::vector<TokenAdjustment> entries(kVocabSize);
  for (TokenId token = 0; token < kVocabSize; ++token) entries[token].token = token;
  for (const TokenAdjustment& entry :
       std::span(batch.adjustments).subspan(spec.first_adjustment, spec.num_adjustments)) {
    entries[entry.token] = entry;
  }
  if (spec.count_input_token)
    ++entries[batch.tokens[batch.output_rows[spec.output]]].times_generated;
  if (spec.first_mask_word == kNone) return entries;
  enforce(is_index(spec.first_mask_word, batch.masks), "a sample's mask");
  const std::uint32_t mask = batch.masks[spec.first_mask_word];
  enforce(mask >> kVocabSize == 0, "a mask allows only tokens");
  for (TokenAdjustment& entry : entries) {
    if ((mask >> entry.token & 1U) == 0) entry.bias = -std::numeric_limits<float>::infinity();
  }
  return entries;
}

}  // namespace

FakeRunner::FakeRunner(RunnerInfo info, RunnerHooks hooks, std::int32_t wrong_every)
    : info_(std::move(info)),
      hooks_(std::move(hooks)),
      wrong_every_(wrong_every),
      recurrent_(info_.state_pool.size(), kUnwritten) {
  for (const KvPoolInfo& pool : info_.kv_pools) {
    slots_.emplace_back(pool.num_blocks * info_.tokens_per_block, kUnwritten);
  }
}

void FakeRunner::corrupt_memory() {
  for (auto& pool : slots_) {
    std::ranges::replace_if(pool, [](std::uint64_t slot) { return slot != kUnwritten; }, kNanState);
  }
}

void FakeRunner::give_back(std::int32_t group, BlockId block) {
  const std::vector<std::uint64_t> lost(info_.tokens_per_block, kUnwritten);
  write({.group = group, .block = block}, std::as_bytes(std::span(lost)));
}

void FakeRunner::submit(const Batch& batch) try {
  output_ = Output();  // freed, so that a stale StepResult is caught
  enforce(std::ssize(in_flight_) < info_.max_steps_in_flight, "steps in flight");
  check_slices(batch);
  for (std::size_t g = 0; g < slots_.size(); ++g) check_block_owners(batch, g);
  check_state_runs(batch);
  check_sampling(batch);
  {
    const std::lock_guard lock(mutex_);
    in_flight_.push_back(batch);
  }
  hooks_.on_submit(batch);
} catch (...) {
  drop_steps();
  throw;
}

StepResult FakeRunner::collect() try {
  enforce(!in_flight_.empty(), "only a submitted step is collected");
  hooks_.on_collect();
  Batch batch = in_flight_.front();
  for (const auto& [token, sample] : batch.forwarded_tokens) {
    enforce(is_index(token, batch.tokens) && is_index(sample, previous_samples_), "forwarding");
    batch.tokens[token] = previous_samples_[sample].token;
  }
  links_.resume(batch);
  draw(batch, forward(batch));
  links_.judge(batch, batch.tokens, output_.samples);
  guess(batch);
  previous_samples_ = output_.samples;
  const std::lock_guard lock(mutex_);
  in_flight_.pop_front();
  return {output_.samples, output_.alternatives, output_.logits, links_.guesses()};
} catch (...) {
  drop_steps();
  throw;
}

void FakeRunner::drop_steps() {
  const std::lock_guard lock(mutex_);
  in_flight_.clear();
}

std::size_t FakeRunner::shard_bytes(std::int32_t /*rank*/, std::int32_t group) const {
  return (std::cmp_equal(group, slots_.size()) ? 1 : info_.tokens_per_block) *
         sizeof(std::uint64_t);
}

void FakeRunner::read(const BlockShard& shard, std::span<std::byte> destination) {
  std::ranges::copy(bytes_of(shard), destination.begin());
  const std::lock_guard lock(mutex_);
  enforce(!is_written_in_flight(shard.group, shard.block), "no block is saved while it is written");
}

void FakeRunner::write(const BlockShard& shard, std::span<const std::byte> source) {
  std::ranges::copy(source, bytes_of(shard).begin());
  const std::lock_guard lock(mutex_);
  enforce(!is_named_in_flight(shard.group, shard.block), "no block in flight is loaded over");
}

std::span<std::byte> FakeRunner::bytes_of(const BlockShard& shard) {
  if (std::cmp_equal(shard.group, slots_.size())) {
    return std::as_writable_bytes(std::span(&recurrent_.at(shard.block), 1));
  }
  const std::size_t size = info_.tokens_per_block;
  return std::as_writable_bytes(std::span(slots_[shard.group]).subspan(shard.block * size, size));
}

bool FakeRunner::is_named_in_flight(std::size_t group, BlockId id) const {
  const auto is_source = [&](const BlockCopy& copy) {
    return std::cmp_equal(copy.group, group) && copy.source == id;
  };
  return std::ranges::any_of(in_flight_, [&](const Batch& batch) {
    if (group == slots_.size()) {
      return std::ranges::count(batch.state_runs, id, &StateRun::source) > 0 ||
             std::ranges::count(batch.state_runs, id, &StateRun::destination) > 0;
    }
    return std::ranges::count(batch.block_tables[group], id) > 0 ||
           std::ranges::any_of(batch.block_copies, is_source);
  });
}

bool FakeRunner::is_written_in_flight(std::size_t group, BlockId id) const {
  const std::int32_t block_size = info_.tokens_per_block;
  for (const Batch& batch : in_flight_) {
    if (group == slots_.size()) {
      if (std::ranges::count(batch.state_runs, id, &StateRun::destination) > 0) return true;
      continue;
    }
    for (const SequenceSlice& slice : batch.slices) {
      const auto table = table_of(batch, slice, group);
      if (std::ranges::count(table.subspan(slice.start_position / block_size), id) > 0) return true;
    }
  }
  return false;
}

void FakeRunner::check_slices(const Batch& batch) const {
  enforce(!batch.tokens.empty() && std::ssize(batch.tokens) <= info_.max_tokens, "max_tokens");
  enforce(std::ssize(batch.slices) <= info_.max_slices, "max_slices");
  enforce(std::ssize(batch.block_copies) <= info_.max_block_copies, "max_block_copies");
  enforce(batch.block_tables.size() == slots_.size(), "a table for each group");
  std::int32_t num_tokens = 0;
  std::int32_t num_blocks = 0;
  for (const SequenceSlice& slice : batch.slices) {
    enforce(slice.num_tokens > 0 && slice.first_token == num_tokens, "slices have no gaps");
    enforce(slice.first_block == num_blocks, "tables lie end to end");
    enforce(slice.start_position >= 0 && end_of(slice) <= info_.max_seq_len, "max_seq_len");
    num_tokens += slice.num_tokens;
    const std::int32_t needed = ceil_div(end_of(slice), info_.tokens_per_block);
    const auto given = static_cast<std::int32_t>(table_of(batch, slice, 0).size());
    enforce(info_.draft_head ? given >= needed : given == needed, "a table's length");
    num_blocks += given;
  }
  enforce(batch.links.size() == batch.slices.size() || (batch.links.empty() && !info_.draft_head),
          "links");
  if (std::ranges::any_of(batch.links, [](const auto& link) { return link.previous != kNone; })) {
    enforce(num_tokens <= info_.max_rows_ahead, "max_rows_ahead");
    for (const SliceLink& link : batch.links) {
      enforce(link.num_tokens == link.num_drafts + 1, "no prompt follows unjudged drafts");
    }
  }
  enforce(num_tokens == std::ssize(batch.tokens), "slices cover the tokens");
  for (const auto& table : batch.block_tables) enforce(std::ssize(table) == num_blocks, "tables");
  for (const TokenId token : batch.tokens) enforce(token >= 0 && token < kVocabSize, "token ids");
}

void FakeRunner::check_block_owners(const Batch& batch, std::size_t group) const {
  const std::int32_t block_size = info_.tokens_per_block;
  const auto is_block = [&](BlockId id) {
    return id >= 0 && id < info_.kv_pools[group].num_blocks;
  };

  for (const BlockId id : batch.block_tables[group]) {
    enforce(is_block(id) || (id == kReleasedBlock && info_.kv_pools[group].window), "block ids");
  }
  for (const SequenceSlice& slice : batch.slices) {
    const auto table = table_of(batch, slice, group);
    for (auto i = slice.start_position / block_size; i < std::ssize(table); ++i) {
      enforce(std::ranges::count(batch.block_tables[group], table[i]) == 1 && is_block(table[i]),
              "a block that is written has one owner");
      const bool is_new =
          i * block_size >= slice.start_position && !may_follow_spare_slots(batch, slice);
      enforce(!is_new || !is_named_in_flight(group, table[i]),
              "no block in flight changes its owner");
    }
  }
  for (const BlockCopy& copy : batch.block_copies) {
    enforce(is_index(copy.group, slots_), "a copy's group");
    if (std::cmp_not_equal(copy.group, group)) continue;
    enforce(is_block(copy.source) && is_block(copy.destination), "a copy's blocks");
    enforce(!is_named_in_flight(group, copy.destination), "no block in flight is copied over");
    for (const BlockCopy& other : batch.block_copies) {
      enforce(other.group != copy.group || other.source != copy.destination, "chained copies");
    }
  }
}

void FakeRunner::check_state_runs(const Batch& batch) const {
  enforce(batch.state_runs.empty() == recurrent_.empty(), "runs are for a recurrent state");
  if (recurrent_.empty()) return;
  std::map<StateSlot, const SequenceSlice*> writers;
  auto run = batch.state_runs.begin();
  for (const SequenceSlice& slice : batch.slices) {
    std::int32_t token = slice.first_token;
    for (; token < slice.first_token + slice.num_tokens; token += run++->num_tokens) {
      enforce(run != batch.state_runs.end() && run->first_token == token && run->num_tokens > 0,
              "runs have no gaps");
      enforce(is_index(run->destination, recurrent_), "a run's destination");
      enforce(writers.emplace(run->destination, &slice).second, "a slot is written once");
      enforce(token == slice.first_token ? (run->source == kNoState) == (slice.start_position == 0)
                                         : run->source == std::prev(run)->destination,
              "a run's source");
    }
    enforce(token == slice.first_token + slice.num_tokens, "a run lies in one slice");
  }
  enforce(run == batch.state_runs.end(), "runs cover only the tokens");
  for (const StateRun& each : batch.state_runs) {
    if (!writers.contains(each.source)) continue;
    const SequenceSlice& writer = *writers.at(each.source);
    const std::int32_t offset = each.first_token - writer.first_token;
    enforce(offset >= 0 && offset < writer.num_tokens, "no slice reads what another writes");
  }
}

void FakeRunner::check_sampling(const Batch& batch) const {
  enforce(std::ssize(batch.output_rows) <= info_.max_outputs, "max_outputs bounds rows");
  enforce(std::ssize(batch.samples) <= info_.max_outputs, "max_outputs bounds samples");
  std::int32_t previous_row = -1;
  for (const std::int32_t row : batch.output_rows) {
    enforce(is_index(row, batch.tokens) && row > std::exchange(previous_row, row), "output rows");
  }
  for (const std::int32_t output : batch.returned_logits) {
    enforce(is_index(output, batch.output_rows), "returned logits");
  }
  for (const SampleSpec& spec : batch.samples) {
    enforce(is_index(spec.output, batch.output_rows), "a sample's row");
    enforce(spec.num_alternatives <= std::min(kMaxAlternatives, kVocabSize), "alternatives");
    enforce(spec.first_adjustment + spec.num_adjustments <= std::ssize(batch.adjustments),
            "a sample's adjustments");
    TokenId previous = -1;
    for (const TokenAdjustment& entry :
         std::span(batch.adjustments).subspan(spec.first_adjustment, spec.num_adjustments)) {
      enforce(entry.token < kVocabSize && entry.token > std::exchange(previous, entry.token),
              "adjustments ascend");
    }
  }
}

std::vector<std::uint64_t> FakeRunner::forward(const Batch& batch) {
  const std::int32_t block_size = info_.tokens_per_block;
  for (const BlockCopy& copy : batch.block_copies) {
    const auto pool = slots_[copy.group].begin();
    std::copy_n(pool + copy.source * block_size, block_size, pool + copy.destination * block_size);
  }
  std::vector<std::uint64_t> states;
  auto run = batch.state_runs.begin();
  for (const SequenceSlice& slice : batch.slices) {
    const auto slot = [&](std::size_t group, std::int32_t position) -> std::uint64_t& {
      const BlockId id = batch.block_tables[group][slice.first_block + position / block_size];
      enforce(id != kReleasedBlock, "a released block is never read");
      return slots_[group][id * block_size + position % block_size];
    };
    for (std::int32_t position = slice.start_position; position < end_of(slice); ++position) {
      if (!recurrent_.empty() && run->first_token == std::ssize(states) && position > 0) {
        enforce(slot_value(recurrent_.at(run->source), 0) == slot(0, position - 1),
                "a run starts from the state after the token before");
      }
      states.push_back(
          next_state(batch.tokens[states.size()], position, info_.kv_pools, slot, slice.is_long));
      for (std::size_t g = 0; g < slots_.size(); ++g)
        slot(g, position) = slot_value(states.back(), g);
      if (!recurrent_.empty() && run->first_token + run->num_tokens == std::ssize(states)) {
        recurrent_[run++->destination] = states.back();
      }
    }
  }
  return states;
}

// The head is the model itself, but wrong at every fifth position. It writes where a real one does.
void FakeRunner::guess(const Batch& batch) {
  if (batch.guess_samples.empty()) return;
  const DraftHeadInfo& head = info_.draft_head.value();
  const std::size_t count = batch.guess_samples.size();
  enforce(std::cmp_less_equal(count, head.max_guessers) && batch.guess_depth > 0 &&
              batch.guess_depth <= head.max_depth,
          "the head's limits");
  std::vector<SampledToken> guesses(count * batch.guess_depth);
  for (std::size_t i = 0; i < batch.links.size(); ++i) {
    if (batch.links[i].guesser == kNone) continue;
    const SequenceSlice& slice = batch.slices[i];
    const auto slot = [&](std::size_t group, std::int32_t position) -> std::uint64_t& {
      const auto table = table_of(batch, slice, group);
      enforce(position < info_.max_seq_len && is_index(position / info_.tokens_per_block, table),
              "a guesser has room");
      const BlockId id = table[position / info_.tokens_per_block];
      return slots_[group].at(id * info_.tokens_per_block + position % info_.tokens_per_block);
    };
    const std::int32_t first = end_of(slice) - links_.verdicts()[i].num_rejected;
    SampleSpec spec = batch.guess_samples[batch.links[i].guesser];
    TokenId token = links_.verdicts()[i].token;
    for (std::int32_t j = 0; j < std::max(batch.guess_depth, head.block_size); ++j) {
      const std::uint64_t state = next_state(token, first + j, info_.kv_pools, slot, slice.is_long);
      for (std::size_t g = 0; g < slots_.size(); ++g) {
        if (head.block_size > 0 || j + 1 < batch.guess_depth)
          slot(g, first + j) = slot_value(state, g);
      }
      spec.position = first + j + 1;
      SampledToken drawn = sample(logits_of(state), spec, adjustments_of(batch, spec));
      token = drawn.token = spec.position % 5 == 0 ? (drawn.token + 1) % kPoisonToken : drawn.token;
      if (j < batch.guess_depth) guesses[j * count + batch.links[i].guesser] = drawn;
    }
  }
  links_.add_guesses(guesses);
}

void FakeRunner::draw(const Batch& batch, const std::vector<std::uint64_t>& states) {
  output_ = Output();
  for (const SampleSpec& spec : batch.samples) {
    const std::vector<float> logits = logits_of(states[batch.output_rows[spec.output]]);
    output_.samples.push_back(sample(logits, spec, adjustments_of(batch, spec)));
    if (wrong_every_ > 0 && spec.position % wrong_every_ == 0) {
      output_.samples.back().token = (output_.samples.back().token + 1) % kVocabSize;
    }
    std::ranges::copy(likeliest(logits, spec.num_alternatives),
                      std::back_inserter(output_.alternatives));
  }
  for (const std::int32_t output : batch.returned_logits) {
    std::ranges::copy(logits_of(states[batch.output_rows[output]]),
                      std::back_inserter(output_.logits));
  }
}

}  // namespace trtstack::testing
