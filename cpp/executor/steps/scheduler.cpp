#include "executor/steps/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "executor/steps/chunking.h"
#include "support/arithmetic.h"

namespace trtstack {
namespace {

constexpr std::int32_t kMostGrowthBlocks = 8;
constexpr std::int32_t kLongContextSteps = 4;

bool can_decode(const Sequence& sequence) {
  if (sequence.draws_in_flight == 0) return !sequence.awaits_mask() && !sequence.is_waiting;
  return sequence.length() + 1 + sequence.drafts_in_flight < sequence.max_length &&
         !sequence.sampling.needs_previous_token() && !sequence.request->draws_on_host;
}

// The last token is always computed, for its logits, and so is every prompt row still wanted.
TokenSpan reusable_tokens(Sequence& sequence) {
  const PromptOutput& prompt = sequence.request->prompt_output;
  return TokenSpan(sequence.keys())
      .first(prompt.is_complete() ? sequence.length() - 1 : prompt.rows_done);
}

std::int32_t tokens_to_plan(const Sequence* sequence) {
  return sequence->awaits_mask() ? 0
                                 : std::max(0, sequence->context_length - sequence->kv.length());
}

void insert_in_order(std::vector<Sequence*>& sequences, Sequence& sequence) {
  sequences.insert(std::ranges::upper_bound(sequences, &sequence, RunsBefore{}), &sequence);
}

}  // namespace

Scheduler::Scheduler(KvCache& cache, KvTiers* tiers, const ExecutorConfig& config,
                     const ExecutorLimits& limits, const RunnerInfo& runner)
    : cache_(cache),
      tiers_(tiers),
      config_(config.scheduler_config),
      chunked_context_(config.enable_chunked_context),
      limits_(limits),
      max_outputs_(runner.max_outputs),
      max_short_length_(runner.max_short_length) {}

void Scheduler::remove(Sequence& sequence, KvFate fate) {
  if (sequence.phase == Phase::kQueued) {
    queue_.erase(&sequence);
  } else if (sequence.holds_blocks() && fate == KvFate::kKeep) {
    cache_.close(sequence.kv, sequence.keys());
  } else if (sequence.holds_blocks()) {
    cache_.discard(sequence.kv);
  }
  sequence.fetch.reset();
  sequence.draft_state.reset();
  if (blocked_ == &sequence) blocked_ = nullptr;
  sequence.phase = Phase::kEnded;
  has_ended_sequences_ = true;
}

void Scheduler::forget_ended() {
  if (!std::exchange(has_ended_sequences_, false)) return;
  const auto has_ended = [](const Sequence* sequence) { return sequence->phase == Phase::kEnded; };
  std::erase_if(running_, has_ended);
  std::erase_if(contexts_, has_ended);
  std::erase_if(followers_, [&](const Follower& follower) { return has_ended(follower.sequence); });
  for (Follower& follower : followers_) {
    if (follower.leader != nullptr && has_ended(follower.leader)) follower.leader = nullptr;
  }
}

// Decoding is served first, with blocks and with tokens, so that no prompt can stall it.
void Scheduler::plan(PlannedStep& step, bool step_in_flight) {
  step.clear();
  if (must_drain_ && step_in_flight) return;
  must_drain_ = false;
  has_headroom_ = false;
  forget_ended();

  restart_outgrown();
  plan_decoding(step, step_in_flight);
  step.stats.num_gen_requests = static_cast<std::int32_t>(step.slices.size());
  std::erase_if(contexts_, [](const Sequence* sequence) {
    return !sequence->holds_blocks() || sequence->kv.committed() >= sequence->context_length;
  });
  if (!must_drain_) {
    start_followers();
    if (!image_lacks_room_ || step.slices.empty()) start_queued();
    if (!step_in_flight) unblock_beams(step);
  }
  plan_contexts(step);

  step.stats.num_scheduled_requests = static_cast<std::int32_t>(step.slices.size());
}

std::optional<std::int32_t> Scheduler::most_decodes() const {
  const auto may_compute_prompt = [this](const Sequence* sequence) {
    return sequence->phase == Phase::kContext || outgrows_short(*sequence);
  };
  if (!queue_.empty() || !followers_.empty() || std::ranges::any_of(running_, may_compute_prompt)) {
    return std::nullopt;
  }
  return static_cast<std::int32_t>(running_.size());
}

// Whether its next token would make it long, which voids its KV.
bool Scheduler::outgrows_short(const Sequence& sequence) const {
  return sequence.kv.length() == max_short_length_ && !sequence.is_long;
}

// Each keeps its place in the batch, and starts again once the host has its last token.
void Scheduler::restart_outgrown() {
  if (max_short_length_ >= limits_.max_seq_len) return;
  for (Sequence* sequence : running_) {
    if (!outgrows_short(*sequence) || sequence->draws_in_flight > 0 || sequence->is_waiting)
      continue;
    release(*sequence);
    follow({sequence});
  }
  std::erase_if(running_, [](const Sequence* sequence) { return !sequence->holds_blocks(); });
}

void Scheduler::plan_decoding(PlannedStep& step, bool step_in_flight) {
  // By index: make_room shortens the list.
  for (std::size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.phase != Phase::kDecoding || !can_decode(sequence) || outgrows_short(sequence)) {
      continue;
    }
    const std::int32_t start = sequence.kv.length();
    if (cache_.append(sequence.kv, 1) == 1 || (!step_in_flight && make_room(sequence, step))) {
      step.slices.push_back({&sequence, start, start + 1});
    } else if (step_in_flight) {
      must_drain_ = true;
    }
  }
}

// Preempts the least urgent sequences until this one has its slot, or is itself preempted.
bool Scheduler::make_room(Sequence& sequence, PlannedStep& step) {
  do {
    Sequence& victim = *running_.back();
    running_.pop_back();
    release(victim);
    add(victim);
    ++step.stats.num_paused_requests;
    if (&victim == &sequence) return false;
  } while (cache_.append(sequence.kv, 1) == 0);
  return true;
}

void Scheduler::release(Sequence& sequence) {
  cache_.close(sequence.kv, sequence.keys());
  std::ranges::fill(sequence.image_features, nullptr);
  sequence.draft_state.reset();
}

void Scheduler::plan_contexts(PlannedStep& step) {
  const std::int32_t tokens = limits_.max_num_tokens - step.stats.num_gen_requests;
  std::int32_t outputs = max_outputs_ - step.stats.num_gen_requests;
  const std::span<Sequence*> passing =
      order_contexts(tokens, plan_whole_image(tokens, outputs, step));
  const std::int32_t taken =
      plan_chunks(passing, (tokens - step.stats.num_ctx_tokens) / 2, outputs / 2, step);
  plan_chunks(std::span(served_).subspan(passing.size()), tokens - step.stats.num_ctx_tokens,
              outputs - taken, step);
}

// An image that cannot be cut might never fit a share of a step, so the first one that is due goes
// before the other contexts. Returns its sequence.
Sequence* Scheduler::plan_whole_image(std::int32_t tokens, std::int32_t& outputs,
                                      PlannedStep& step) {
  image_lacks_room_ = false;
  if (!chunked_context_) return nullptr;
  for (Sequence* sequence : contexts_) {
    const RequestState& request = *sequence->request;
    if (request.images == nullptr || tokens_to_plan(sequence) == 0) continue;
    const std::int32_t start = sequence->kv.length();
    const std::int32_t size = request.images->first_cut(start) - start;
    if (size == 1 || sequence->computable(size) < size) continue;
    image_lacks_room_ = size > tokens || (!request.prompt_output.is_complete() && size > outputs);
    if (image_lacks_room_) return nullptr;
    const std::int32_t share = contexts_.size() == 1 ? tokens : std::max(size, tokens / 2);
    outputs -= plan_chunks({&sequence, 1}, share, outputs, step);
    return sequence;
  }
  return nullptr;
}

// Fills served_, and returns its first part: the short contexts that pass a long one, which would
// otherwise hold them up until its end.
std::span<Sequence*> Scheduler::order_contexts(std::int32_t budget, const Sequence* planned) {
  served_.clear();
  std::ranges::copy_if(contexts_, std::back_inserter(served_), [planned](const Sequence* sequence) {
    return sequence != planned && tokens_to_plan(sequence) > 0;
  });
  if (served_.empty() || !chunked_context_ ||
      config_.context_chunking_policy != ContextChunkingPolicy::kFirstComeFirstServed) {
    return {};
  }
  const Sequence* first = served_.front();
  const std::int32_t left = tokens_to_plan(first);
  if (left <= kLongContextSteps * chunk_limit(*first, budget)) return {};
  const auto passes = [&](const Sequence* sequence) {
    return sequence->request->spec.priority == first->request->spec.priority &&
           tokens_to_plan(sequence) < left / kLongContextSteps;
  };
  const auto place = [&](const Sequence* sequence) {
    return passes(sequence) ? tokens_to_plan(sequence) : left;
  };
  std::ranges::sort(served_, [&](const Sequence* a, const Sequence* b) {
    return place(a) != place(b) ? place(a) < place(b) : RunsBefore{}(a, b);
  });
  return {served_.begin(), std::ranges::find_if_not(served_, passes)};
}

std::int32_t Scheduler::chunk_limit(const Sequence& sequence, std::int32_t wanted) const {
  return sequence.request->prompt_output.is_complete() ? wanted : std::min(wanted, max_outputs_);
}

// Returns how many of the `outputs` it has used.
std::int32_t Scheduler::plan_chunks(std::span<Sequence* const> contexts, std::int32_t budget,
                                    std::int32_t outputs, PlannedStep& step) {
  chunk_sizes_.clear();
  for (const Sequence* sequence : contexts) {
    chunk_sizes_.push_back(sequence->computable(chunk_limit(*sequence, tokens_to_plan(sequence))));
  }
  if (chunked_context_) {
    cut_into_chunks(chunk_sizes_, budget, config_.context_chunking_policy);
  } else {
    keep_whole_contexts(chunk_sizes_, budget, limits_.max_num_tokens);
  }

  std::int32_t outputs_left = outputs;
  for (std::size_t i = 0; i < contexts.size() && outputs_left > 0; ++i) {
    if (chunk_sizes_[i] == 0) continue;
    Sequence& sequence = *contexts[i];
    const bool wants_rows = !sequence.request->prompt_output.is_complete();
    const std::int32_t start = sequence.kv.length();
    const std::int32_t size = append_context(
        sequence, wants_rows ? std::min(chunk_sizes_[i], outputs_left) : chunk_sizes_[i]);
    if (size == 0) continue;
    outputs_left -= wants_rows ? size : 1;
    if (start + size == sequence.context_length) sequence.phase = Phase::kDecoding;
    step.slices.push_back({&sequence, start, start + size});
    ++step.stats.num_context_requests;
    step.stats.num_ctx_tokens += size;
  }
  return outputs - outputs_left;
}

// Returns how many tokens have got slots. They never end inside an image that cannot be cut.
std::int32_t Scheduler::append_context(Sequence& sequence, std::int32_t wanted) {
  const std::int32_t start = sequence.kv.length();
  const std::int32_t granted = cache_.append(sequence.kv, sequence.computable(wanted));
  if (sequence.request->images == nullptr) return granted;
  const std::int32_t end = std::max(start, sequence.request->images->last_cut(start + granted));
  if (end < start + granted) cache_.roll_back(sequence.kv, end);
  return end - start;
}

void Scheduler::start_followers() {
  for (const Follower& follower : std::exchange(followers_, {})) {
    const Sequence* leader = follower.leader;
    if (leader != nullptr && leader->holds_blocks() &&
        leader->kv.committed() < follower.awaited_length) {
      followers_.push_back(follower);
    } else if (!try_start(*follower.sequence)) {
      add(*follower.sequence);
    }
  }
}

// Strictly in order: if smaller sequences could pass one that lacks room, it might never start.
void Scheduler::start_queued() {
  if (config_.capacity_scheduler_policy == CapacitySchedulerPolicy::kStaticBatch &&
      !running_.empty()) {
    return;
  }
  while (!queue_.empty() && has_place_for(**queue_.begin())) {
    Sequence* head = *queue_.begin();
    if (head == blocked_ && cache_.room_version() == blocked_at_version_) return;
    blocked_ = nullptr;
    if (!try_start(*head)) {
      blocked_ = head;
      blocked_at_version_ = cache_.room_version();
      return;
    }
    queue_.erase(queue_.begin());
  }
}

// Makes the sequence a follower or gives it blocks. Returns false if there is no room.
bool Scheduler::try_start(Sequence& sequence) {
  sequence.prepare();
  sequence.is_long = sequence.length() > max_short_length_;
  const CacheScope scope = sequence.request->scope_of(sequence.is_long);
  const TokenSpan reusable = reusable_tokens(sequence);
  // The token that reaches max_length is never fed back, so it needs no slot.
  const std::int32_t reserved_length = may_preempt() ? sequence.length() : sequence.max_length - 1;
  if (may_preempt()) measure_headroom();
  if (tiers_ != nullptr && scope) {
    const FetchStatus status = tiers_->fetch(
        sequence.fetch, {*scope, reusable, reserved_length, sequence.request->spec.kv_transfer});
    if (status == FetchStatus::kWaiting) follow({&sequence});
    if (status != FetchStatus::kDone) return status == FetchStatus::kWaiting;
  }
  PrefixMatch match = sequence.request->metrics.first_token_time
                          ? cache_.find_again(scope, sequence.keys(), sequence.request->id)
                          : cache_.find(scope, reusable);
  if (const Follower follower = find_leader(sequence, reusable, match.num_tokens);
      follower.leader != nullptr) {
    follow(follower);
    return true;
  }
  if (!open_cache(sequence, scope, std::move(match), reserved_length)) return false;
  begin_context(sequence);
  if (may_preempt()) add_headroom(sequence);
  return true;
}

bool Scheduler::may_preempt() const {
  return config_.capacity_scheduler_policy == CapacitySchedulerPolicy::kMaxUtilization;
}

// A sequence that took the last free blocks would be preempted as soon as the others grew, and its
// prompt computed for nothing. So it starts only if those that run are left room to go on.
void Scheduler::measure_headroom() {
  if (std::exchange(has_headroom_, true)) return;
  cache_.clear_headroom();
  for (const Sequence* sequence : running_) add_headroom(*sequence);
}

// An answer that is long already is likely to get longer.
void Scheduler::add_headroom(const Sequence& sequence) {
  const std::int32_t block = cache_.tokens_per_block();
  const std::int32_t growth =
      std::clamp(sequence.num_generated() / 2, block, kMostGrowthBlocks * block);
  cache_.add_headroom(sequence.kv, std::min(sequence.length() + growth, sequence.max_length - 1));
}

// Waiting costs a step or two, so it must save a block of tokens, or any within one request.
// Nothing waits for a sequence of lower priority.
Scheduler::Follower Scheduler::find_leader(Sequence& sequence, TokenSpan reusable,
                                           std::int32_t num_cached) {
  const RequestState& request = *sequence.request;
  if (!request.scope) return {};
  const std::int32_t block = cache_.tokens_per_block();
  const std::int32_t prompt_length = request.prompt_length();
  const std::int32_t needed = cache_.reusable_length(num_cached + block);
  const bool sibling_helps = !request.prompt_output.is_complete() ||
                             cache_.forkable_length(prompt_length - 1) > num_cached;

  for (Sequence* other : contexts_) {
    if (other->is_long != sequence.is_long) continue;
    if (other->request == &request && sibling_helps && other->kv.committed() < prompt_length) {
      return {&sequence, other, prompt_length};
    }
    // The comparison of one token rules out nearly all others cheaply.
    if (needed > std::ssize(reusable) || needed > other->context_length ||
        other->keys()[needed - 1] != reusable[needed - 1] ||
        (other->kv.committed() >= needed && !cache_.has_states()) ||
        other->request->spec.priority < request.spec.priority ||
        other->request->scope != request.scope) {
      continue;
    }
    const std::int32_t shared =
        cache_.reusable_length(common_prefix_length(other->keys(), reusable));
    if (shared >= needed && cache_.ask_to_share(other->kv, shared)) {
      return {&sequence, other, std::min(round_up(shared, block), other->context_length)};
    }
  }
  return {};
}

void Scheduler::follow(const Follower& follower) {
  follower.sequence->phase = Phase::kFollowing;
  followers_.push_back(follower);
}

void Scheduler::begin_context(Sequence& sequence) {
  sequence.fetch.reset();
  sequence.phase = Phase::kContext;
  sequence.context_length = sequence.length();
  insert_in_order(running_, sequence);
  insert_in_order(contexts_, sequence);

  RequestState& request = *sequence.request;
  if (request.has_started()) return;
  request.metrics.first_scheduled_time = Clock::now();
  request.num_cached_tokens = sequence.kv.committed();
  started_.add(request);
}

void Scheduler::add(Sequence& sequence) {
  sequence.phase = sequence.is_waiting ? Phase::kParked : Phase::kQueued;
  if (!sequence.is_waiting) queue_.insert(&sequence);
}

}  // namespace trtstack
