#include "executor/speculation/speculator.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "executor/guided/guide.h"

namespace trtstack {
namespace {

constexpr float kLeastWorth = 0.1F;
// A head's guesses are paid for by the time they are verified, and then cost only their rows.
constexpr float kLeastWorthOfGuess = 0.04F;
// Drafts must promise this much more than a plain step, since measurements are noisy.
constexpr double kLeastGain = 1.03;
// A drafter's catching up must pay within this many steps.
constexpr std::int32_t kHorizon = 128;

}  // namespace

std::unique_ptr<Speculator> make_speculator(const std::optional<SpeculativeConfig>& config,
                                            std::unique_ptr<Runner> draft_runner, KvCache& cache,
                                            const ExecutorLimits& limits,
                                            const RunnerInfo& runner) {
  if (config ? config->max_draft_len == 0 : !runner.draft_head) return nullptr;
  return std::make_unique<Speculator>(config.value_or(SpeculativeConfig()), std::move(draft_runner),
                                      cache, limits, runner);
}

Speculator::Speculator(const SpeculativeConfig& config, std::unique_ptr<Runner> draft_runner,
                       KvCache& cache, const ExecutorLimits& limits, const RunnerInfo& runner)
    : adaptive_(config.adaptive),
      runner_(runner),
      max_rows_(std::min(limits.max_num_tokens, runner.max_outputs)),
      max_seq_len_(limits.max_seq_len),
      cache_(cache),
      chances_(config.max_draft_len) {
  if (config.use_draft_head.value_or(false) && (draft_runner != nullptr || !runner.draft_head)) {
    throw std::invalid_argument(
        draft_runner != nullptr
            ? "speculative_config can have use_draft_head or a draft_engine, not both"
            : "the engine has no draft head, so use_draft_head cannot be true, and "
              "--max-draft-len needs --speculate-ngram or --draft-engine");
  }
  if (cache.has_states() && !cache.has_snapshots()) {
    throw std::invalid_argument(
        "speculative_config needs a state_cache_size above 0; a max_draft_len of 0 turns it off");
  }
  if (draft_runner != nullptr) {
    drafter_ = make_engine_drafter(std::move(draft_runner), limits);
  } else if (runner.draft_head && config.use_draft_head.value_or(true)) {
    auto head = std::make_unique<HeadDrafter>(*runner.draft_head, /*looks_up=*/adaptive_);
    head_ = head.get();
    drafter_ = std::move(head);
  } else {
    drafter_ = make_lookup_drafter();
  }
}

void Speculator::add_drafts(PlannedStep& step, bool step_in_flight) {
  if (!step_in_flight || runner_.max_rows_ahead > 0) verify_drafts(step, step_in_flight);
  if (head_ == nullptr) return;
  order_guesses(step);
  HeadDrafter::note_orders(step);
}

void Speculator::verify_drafts(PlannedStep& step, bool step_in_flight) {
  const auto follows_drafts = [](const StepSlice& slice) {
    return slice.sequence->drafts_in_flight > 0;
  };
  const bool is_unsure = step_in_flight && std::ranges::any_of(step.slices, follows_drafts);
  choose(step, {.forecaster = *drafter_,
                .max_rows = is_unsure ? std::min(max_rows_, runner_.max_rows_ahead) : max_rows_,
                .runs_ahead = step_in_flight});
  std::ranges::sort(candidates_, {}, &Candidate::slice);
  std::vector<Draft> drafts;
  for (const Candidate& candidate : candidates_) {
    Sequence* sequence = step.slices[candidate.slice].sequence;
    if (drafts.empty() || drafts.back().sequence != sequence) drafts.push_back({sequence});
    ++drafts.back().wanted;
  }
  if (drafts.empty()) return;
  drafter_->draft(drafts);

  // Grammars look ahead on this thread. That counts as part of the step, and may add half to it.
  step.started = Clock::now();
  const Seconds plain = costs_.estimate(step.stats.num_gen_requests);
  const Clock::time_point deadline =
      adaptive_ ? step.started + std::chrono::duration_cast<Clock::duration>(plain / 2)
                : Clock::time_point::max();
  auto draft = drafts.begin();
  for (StepSlice& slice : step.slices) {
    if (draft != drafts.end() && draft->sequence == slice.sequence) {
      attach(*draft++, deadline, slice, step);
    }
  }
}

bool Speculator::can_run_ahead(const Sequence& sequence) const {
  return sequence.sampling.ignores_tokens_after(sequence.length()) &&
         drafter_->can_draft_ahead(sequence);
}

bool Speculator::needs_results_of(const PlannedStep& in_flight,
                                  std::optional<std::int32_t> most_decodes) {
  choose(in_flight, {.forecaster = *drafter_, .max_rows = max_rows_, .is_next_step = true});
  if (in_flight.drafts.empty() && candidates_.empty()) return false;
  const std::size_t rows = std::max(in_flight.drafts.size(), candidates_.size());
  if (!most_decodes || std::cmp_greater(*most_decodes + rows, runner_.max_rows_ahead)) return true;
  const auto must_wait = [this](const StepSlice& slice) {
    return slice.sequence->phase == Phase::kDecoding && !can_run_ahead(*slice.sequence);
  };
  return std::ranges::any_of(
             in_flight.slices,
             [&](const StepSlice& slice) { return slice.num_drafts > 0 && must_wait(slice); }) ||
         std::ranges::any_of(candidates_, [&](const Candidate& candidate) {
           return must_wait(in_flight.slices[candidate.slice]);
         });
}

void Speculator::settle(PlannedStep& step) const {
  for (StepSlice& slice : step.slices) {
    if (slice.sequence->phase == Phase::kEnded) continue;
    if (slice.follows_drafts) {
      const std::int32_t num_rejected = slice.start - slice.sequence->kv.committed();
      slice.start -= num_rejected;
      slice.end -= num_rejected;
    }
    if (slice.previous_guesser != kNone) {
      drafter_->settle(slice, std::span(step.drafts).subspan(slice.first_draft, slice.num_drafts));
    }
  }
}

void Speculator::observe(const PlannedStep& step, const StepResult& result) {
  const auto num_drafts = static_cast<std::int32_t>(step.drafts.size());
  if (step.stats.num_context_requests == 0) {
    // A step that the host collects late makes the next seem shorter than its own guesses.
    const Seconds whole = step.duration;
    costs_.record(step.stats.num_gen_requests + num_drafts,
                  std::max(whole - Seconds(result.guess_seconds), whole / 4));
  }
  stats_.num_draft_tokens += num_drafts;
  stats_.num_accepted_tokens += step.num_accepted;
  drafter_->observe(step, result);
}

// Leaves in candidates_ the draft tokens worth having. A step with a prompt's chunk gets none: it
// is long already, and its time says little about a decoding step's.
void Speculator::choose(const PlannedStep& step, const Occasion& occasion) {
  candidates_.clear();
  const std::int32_t num_sequences = step.stats.num_gen_requests;
  if (step.stats.num_context_requests > 0 || num_sequences >= occasion.max_rows) return;
  if (adaptive_ && costs_.estimate(num_sequences) == Seconds{}) return;

  for (std::int32_t i = 0; i < num_sequences; ++i) {
    const Sequence& sequence = *step.slices[i].sequence;
    if (sequence.request->draws_on_host) continue;
    if (sequence.phase == Phase::kDecoding) add_candidates(step, i, occasion);
  }
  std::ranges::sort(candidates_, [](const Candidate& a, const Candidate& b) {
    return std::tie(b.worth, a.depth, a.slice) < std::tie(a.worth, b.depth, b.slice);
  });
  candidates_.resize(std::min<std::size_t>(candidates_.size(), occasion.max_rows - num_sequences));
  if (adaptive_) candidates_.resize(most_profitable_count(num_sequences, occasion.forecaster));
}

void Speculator::add_candidates(const PlannedStep& step, std::int32_t slice,
                                const Occasion& occasion) {
  Sequence& sequence = *step.slices[slice].sequence;
  // Of the tokens before the drafts, should all those in flight be accepted.
  const std::int32_t length = step.slices[slice].end + (occasion.is_next_step ? 1 : 0);
  const std::int32_t tokens_left = sequence.max_length - length;
  std::int32_t room = tokens_left - 1;
  // A draft must not make a short sequence long.
  if (!sequence.is_long) room = std::min(room, runner_.max_short_length - length);
  if (room <= 0) return;
  const auto chances = std::span(chances_).first(std::min<std::size_t>(chances_.size(), room));
  std::ranges::fill(chances, 0.0F);
  occasion.forecaster.forecast(sequence, chances);
  if (chances.front() == 0 || (occasion.runs_ahead && !can_run_ahead(sequence))) return;

  float share_left = 1;  // of the gain, once catching up is paid for
  if (adaptive_) {
    const std::int32_t num_sequences = step.stats.num_gen_requests;
    const Seconds time_per_token = costs_.estimate(num_sequences) / num_sequences;
    const std::int32_t steps = std::min(tokens_left / 2, kHorizon);
    share_left -=
        static_cast<float>(occasion.forecaster.time_to_catch_up(sequence) / time_per_token / steps);
  }
  const float least_worth = head_ != nullptr ? kLeastWorthOfGuess : kLeastWorth;
  std::int32_t depth = 0;
  for (const float chance : chances) {
    if (chance * share_left <= (adaptive_ ? least_worth : 0)) break;
    candidates_.push_back({chance * share_left, slice, ++depth});
  }
}

// How many of the best candidates give the most tokens a second.
std::size_t Speculator::most_profitable_count(std::int32_t num_sequences,
                                              const Forecaster& forecaster) const {
  const Seconds plain = costs_.estimate(num_sequences);
  double best_rate = kLeastGain * num_sequences / plain.count();
  std::size_t best_count = 0;
  double tokens = num_sequences;
  std::int32_t rows = num_sequences;
  std::int32_t num_drafted = 0;  // sequences
  std::int32_t depth = 0;
  for (const Candidate& candidate : candidates_) {
    tokens += candidate.worth;
    num_drafted += candidate.depth == 1 ? 1 : 0;
    depth = std::max(depth, candidate.depth);
    const Seconds time =
        std::max(plain, costs_.estimate(++rows)) + forecaster.time_to_draft(num_drafted, depth);
    if (tokens / time.count() > best_rate) {
      best_rate = tokens / time.count();
      best_count = rows - num_sequences;
    }
  }
  return best_count;
}

// Drafts take only slots that are to spare, and never preempt.
void Speculator::attach(const Draft& draft, Clock::time_point deadline, StepSlice& slice,
                        PlannedStep& step) {
  Sequence& sequence = *slice.sequence;
  const auto is_end = [&](TokenId token) {
    return draft.guesser == kNone && sequence.request->rules.is_end(token);
  };
  TokenSpan tokens(draft.tokens.begin(), std::ranges::find_if(draft.tokens, is_end));
  if (sequence.guide != nullptr)
    tokens = tokens.first(sequence.guide->look_ahead(tokens, deadline));
  slice.first_draft = static_cast<std::int32_t>(step.drafts.size());
  slice.num_drafts = cache_.append_drafts(sequence.kv, static_cast<std::int32_t>(tokens.size()));
  slice.previous_guesser = draft.guesser;
  slice.end += slice.num_drafts;
  step.drafts.insert(step.drafts.end(), tokens.begin(), tokens.begin() + slice.num_drafts);
}

void Speculator::order_guesses(PlannedStep& step) {
  choose(step, {.forecaster = head_->prospects(), .max_rows = max_rows_, .is_next_step = true});
  if (!candidates_.empty()) {
    choose_guess_depth(step);
  } else if (adaptive_ && step.stats.num_context_requests == 0 && head_->is_due_for_a_try() &&
             step.slices.front().sequence->draft_state != nullptr) {
    candidates_.push_back({.slice = 0, .depth = 1});
    step.guess_depth = 1;
  }

  const DraftHeadInfo& head = *runner_.draft_head;
  for (const Candidate& candidate : candidates_) {
    if (candidate.depth > 1 || step.num_guessers == head.max_guessers) continue;
    StepSlice& slice = step.slices[candidate.slice];
    // The head writes its K and V ahead of the model's.
    const std::int32_t room = max_seq_len_ - slice.end;
    if (head.block_size == 0) step.guess_depth = std::min(step.guess_depth, room + 1);
    const std::int32_t ahead = head.block_size > 0 ? head.block_size : step.guess_depth - 1;
    if (ahead <= room && cache_.make_room_ahead(slice.sequence->kv, ahead)) {
      slice.guesser = step.num_guessers++;
    }
  }
}

// A runner that computes as it goes can see how sure the head is, and go on for as long as that
// pays. For a sampled guess, its probability says too little.
void Speculator::choose_guess_depth(PlannedStep& step) const {
  step.guess_depth = std::ranges::max(candidates_, {}, &Candidate::depth).depth;
  const DraftHeadInfo& head = *runner_.draft_head;
  const auto is_greedy = [&](const Candidate& candidate) {
    return step.slices[candidate.slice].sequence->sampling.is_greedy();
  };
  if (!adaptive_ || runner_.max_steps_in_flight > 1) return;
  if (head.block_size == 0 && !std::ranges::all_of(candidates_, is_greedy)) return;
  step.guess_depth = std::min(static_cast<std::int32_t>(chances_.size()), head.max_depth);
  // A further pass and its rows must gain their share of a step's tokens.
  const std::int32_t count = step.stats.num_gen_requests;
  const Seconds plain = costs_.estimate(count);
  const Seconds rows = std::max(costs_.estimate(3 * count) - plain, Seconds{}) / 2;
  step.least_guess_chance =
      static_cast<float>((head_->prospects().time_to_draft(count, 1) + rows) / plain);
}

}  // namespace trtstack
