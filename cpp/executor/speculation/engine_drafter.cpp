#include <algorithm>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <utility>
#include <vector>

#include "executor/guided/guide.h"
#include "executor/speculation/drafter.h"
#include "executor/speculation/hit_rate.h"
#include "executor/speculation/step_costs.h"
#include "support/message.h"

namespace trtstack {
namespace {

constexpr float kHopefulAcceptance = 0.8F;
constexpr float kSequenceMemory = 24;
constexpr float kOverallMemory = 128;
// Once the target has run alone for this many times what drafting lately took, drafting gets a
// fresh try. Tries that do not pay then cost about 2% in all.
constexpr double kRest = 60;

// A sequence's place in the draft model's cache. Its slots past the committed ones hold `guessed`.
struct DraftKv final : DraftState {
  DraftKv(KvCache& draft_cache, const Tokens& sequence_tokens)
      : cache(draft_cache), tokens(sequence_tokens) {}
  DraftKv(const DraftKv&) = delete;
  DraftKv& operator=(const DraftKv&) = delete;
  ~DraftKv() override { close(); }

  bool is_open() const { return !kv.tables().empty(); }

  void close() {
    if (is_open()) cache.close(kv, tokens);
    guessed.clear();
  }

  // Keeps the guesses that came true. The last token is always computed, for its logits.
  void settle_guesses() {
    if (guessed.empty()) return;
    const TokenSpan known = TokenSpan(tokens).first(tokens.size() - 1);
    const std::int32_t length =
        kv.committed() + common_prefix_length(guessed, known.subspan(kv.committed()));
    cache.roll_back(kv, length);
    cache.commit(kv, known.first(length));
    guessed.clear();
  }

  KvCache& cache;
  const Tokens& tokens;
  SequenceKv kv;
  bool is_long = false;  // by the draft model's own measure
  Tokens guessed;
  std::int32_t num_proposed = 0;  // for the step in flight
  HitRate acceptance;
  std::int32_t trial = 0;  // to which `acceptance` belongs
  bool has_failed = false;
};

DraftKv& state_of(const Sequence& sequence) { return static_cast<DraftKv&>(*sequence.draft_state); }

class EngineDrafter final : public Drafter {
 public:
  EngineDrafter(std::unique_ptr<Runner> runner, const ExecutorLimits& target)
      : runner_(std::move(runner)),
        cache_(runner_->info().kv_pools, runner_->info().tokens_per_block,
               /*enable_partial_reuse=*/false, runner_->info().state_pool),
        max_length_(std::min(runner_->info().max_seq_len, cache_.max_sequence_length())),
        max_tokens_(std::min(runner_->info().max_tokens, target.max_num_tokens)) {
    batch_.block_tables.resize(runner_->info().kv_pools.size());
  }

  void forecast(Sequence& sequence, std::span<float> chances) override {
    if (sequence.draft_state == nullptr) {
      sequence.draft_state = std::make_unique<DraftKv>(cache_, sequence.tokens);
    }
    DraftKv& state = state_of(sequence);
    if (has_failed_ || state.has_failed) return;
    if (std::exchange(state.trial, trial_) != trial_) state.acceptance = {};
    const float acceptance = state.acceptance.estimate(acceptance_.estimate(kHopefulAcceptance));
    float so_far = 1;
    for (std::int32_t i = 0; i < std::ssize(chances) && sequence.length() + i <= max_length_; ++i) {
      chances[i] = so_far *= acceptance;
    }
  }

  // It is at most two tokens behind a sequence for which it drafted in the last step.
  Seconds time_to_catch_up(const Sequence& sequence) const override {
    const std::int32_t behind = sequence.length() - state_of(sequence).kv.length();
    if (behind <= 2) return {};
    const std::int32_t chunk = std::min(behind, max_tokens_);
    return costs_.estimate(chunk) * behind / chunk;
  }

  Seconds time_to_draft(std::int32_t num_sequences, std::int32_t depth) const override {
    return depth * costs_.estimate(num_sequences);
  }

  // The requests do not need the draft model, so its failure is not theirs.
  void draft(std::span<Draft> drafts) override {
    recent_work_ *= 0.9;
    rested_ = {};
    try {
      for (catch_up(drafts); !batch_.slices.empty(); feed_guesses()) run_step();
    } catch (const std::exception& error) {
      has_failed_ = true;
      std::cerr << "trtstack: the draft engine failed, so speculation stops: " << error.what()
                << '\n';
    }
    for (const Draft& one : drafts) {
      state_of(*one.sequence).num_proposed = static_cast<std::int32_t>(one.tokens.size());
    }
  }

  void observe(const PlannedStep& step, const StepResult& /*result*/) override {
    for (const StepSlice& slice : step.slices) {
      if (slice.sequence->draft_state == nullptr) continue;
      DraftKv& state = state_of(*slice.sequence);
      const std::int32_t judged =
          std::min(std::exchange(state.num_proposed, 0), slice.num_accepted + 1);
      for (std::int32_t i = 0; i < judged; ++i) {
        state.acceptance.record(i < slice.num_accepted, kSequenceMemory);
        acceptance_.record(i < slice.num_accepted, kOverallMemory);
      }
    }
    if (step.stats.num_context_requests == 0) rested_ += step.duration;
    if (recent_work_ > Seconds{} && rested_ > kRest * recent_work_) {
      recent_work_ = {};
      acceptance_ = {};
      costs_ = {};
      ++trial_;
    }
  }

 private:
  // Feeds each sequence the tokens that the draft model lacks, one chunk's worth in all. Those
  // that reach their end draw their first guess.
  void catch_up(std::span<Draft> drafts) {
    batch_.clear();
    fed_.clear();
    for (Draft& one : drafts) {
      const std::int32_t budget = max_tokens_ - static_cast<std::int32_t>(batch_.tokens.size());
      if (budget == 0 || std::ssize(fed_) == runner_->info().max_slices) return;
      const Sequence& sequence = *one.sequence;
      DraftKv& state = state_of(sequence);
      const bool is_long = sequence.length() > runner_->info().max_short_length;
      if (std::exchange(state.is_long, is_long) != is_long) state.close();
      if (!state.is_open() && !open(sequence, state)) continue;
      state.settle_guesses();
      const std::int32_t start = state.kv.length();
      const std::int32_t size =
          cache_.append(state.kv, std::min(sequence.length() - start, budget));
      if (size > 0) feed(one, TokenSpan(sequence.tokens).subspan(start, size));
    }
  }

  bool open(const Sequence& sequence, DraftKv& state) {
    const RequestState& request = *sequence.request;
    const CacheScope scope = request.owns_scope ? CacheScope() : request.scope_of(state.is_long);
    const TokenSpan reusable = TokenSpan(sequence.tokens).first(sequence.length() - 1);
    return cache_.open(state.kv, scope, cache_.find(scope, reusable), sequence.length(),
                       sequence.length());
  }

  void feed_guesses() {
    batch_.clear();
    for (Draft* one : std::exchange(fed_, {})) {
      DraftKv& state = state_of(*one->sequence);
      if (one->tokens.empty() || std::ssize(one->tokens) == one->wanted || state.has_failed ||
          cache_.append_drafts(state.kv, 1) == 0) {
        continue;
      }
      state.guessed.push_back(one->tokens.back());
      feed(*one, TokenSpan(one->tokens).last(1));
    }
  }

  // `tokens` fill the last slots that the sequence has. Only the first guess knows its mask.
  void feed(Draft& one, TokenSpan tokens) {
    const Sequence& sequence = *one.sequence;
    SequenceKv& kv = state_of(sequence).kv;
    const auto size = static_cast<std::int32_t>(tokens.size());
    const auto first_token = static_cast<std::int32_t>(batch_.tokens.size());
    batch_.slices.push_back({first_token, size, kv.length() - size,
                             static_cast<std::int32_t>(batch_.block_tables.front().size()),
                             state_of(sequence).is_long});
    batch_.tokens.insert(batch_.tokens.end(), tokens.begin(), tokens.end());
    cache_.add_to_batch(kv, kv.length() - size, step_ + 1, batch_);
    fed_.push_back(&one);
    if (kv.length() < sequence.length()) return;

    const bool has_mask = sequence.guide != nullptr && one.tokens.empty();
    sequence.sampling.add_draw({.tokens = sequence.tokens,
                                .drafts = one.tokens,
                                .mask = has_mask ? &sequence.guide->mask(0) : nullptr},
                               static_cast<std::int32_t>(batch_.output_rows.size()), batch_);
    batch_.output_rows.push_back(first_token + size - 1);
    batch_.samples.back().want_log_prob = false;
    batch_.samples.back().num_alternatives = 0;
  }

  void run_step() {
    const Clock::time_point start = Clock::now();
    runner_->submit(batch_);
    const StepResult result = runner_->collect();
    cache_.step_collected(++step_);
    const Seconds time = Clock::now() - start;
    costs_.record(static_cast<std::int32_t>(batch_.tokens.size()), time);
    recent_work_ += time;

    auto sample = result.samples.begin();
    for (Draft* one : fed_) {
      DraftKv& state = state_of(*one->sequence);
      const std::int32_t length = state.kv.length();
      if (state.guessed.empty()) cache_.commit(state.kv, TokenSpan(state.tokens).first(length));
      if (length < one->sequence->length()) continue;
      // Where no token is allowed, token 0 is as good a guess as any.
      state.has_failed = sample->status == SampleStatus::kNonFiniteLogits;
      if (state.has_failed) cache_.discard(state.kv);
      one->tokens.push_back(sample++->token);
    }
  }

  std::unique_ptr<Runner> runner_;
  KvCache cache_;
  std::int32_t max_length_;
  std::int32_t max_tokens_;
  bool has_failed_ = false;

  Batch batch_;
  std::vector<Draft*> fed_;  // one for each of batch_.slices
  StepId step_ = 0;

  std::int32_t trial_ = 0;
  HitRate acceptance_;
  StepCosts costs_;
  Seconds recent_work_{};
  Seconds rested_{};  // the target's time since the last draft
};

}  // namespace

std::unique_ptr<Drafter> make_engine_drafter(std::unique_ptr<Runner> runner,
                                             const ExecutorLimits& target) {
  if (runner->info().vocab_size != target.vocab_size) {
    throw std::invalid_argument(message("speculative_config.draft_engine has a vocabulary of ",
                                        runner->info().vocab_size, " tokens, but the engine has ",
                                        target.vocab_size, ": both need the same tokenizer"));
  }
  return std::make_unique<EngineDrafter>(std::move(runner), target);
}

}  // namespace trtstack
