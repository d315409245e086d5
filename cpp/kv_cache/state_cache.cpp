#include "kv_cache/state_cache.h"

#include <algorithm>
#include <array>
#include <utility>

namespace trtstack {
namespace {

// A later prompt is likely to leave this one so many tokens before its end: if it is the same, if
// a chat template has rewritten the opening of the answer, or if it asks another question.
constexpr std::array kLikelyForks{1, 8, 256};

}  // namespace

const SequenceState::Saved* SequenceState::saved_at(std::int32_t length) const {
  const auto found = std::ranges::find(saved_, length, &Saved::length);
  return found == saved_.end() ? nullptr : &*found;
}

StateCache::StateCache(const StatePoolInfo& pool, std::int32_t tokens_per_block,
                       PrefixCache& prefixes, std::function<void(StateSlot)> on_allocated)
    : pool_(pool),
      tokens_per_block_(tokens_per_block),
      on_allocated_(std::move(on_allocated)),
      num_holders_(pool.num_running),
      snapshots_(pool.num_running, pool.num_snapshots, prefixes) {
  for (StateSlot id = 0; id < pool.num_running; ++id) free_own_.insert(free_own_.end(), id);
}

void StateCache::open(SequenceState& state, const PrefixMatch& match, std::int32_t context_length,
                      bool shares) {
  state.own_ = take_own();
  ++num_expected_;
  state.settled_ = match.num_tokens;
  state.context_length_ = context_length;
  if (!match.path.empty()) {
    state.saved_.push_back({match.num_tokens, match.path.back()->snapshot});
    snapshots_.reuse(state.saved_.back().slot);
  }
  if (!shares) return;
  // Where it parts from an earlier prompt, a third is likely to part too.
  ask_for_snapshot(state, match.num_tokens, match.num_known_tokens);
  for (const std::int32_t distance : kLikelyForks) {
    const std::int32_t fork = context_length - distance;
    ask_for_snapshot(state, match.num_tokens, fork - fork % tokens_per_block_);
  }
}

StateSlot StateCache::take_own() {
  if (free_own_.empty()) {
    const StateSlot spare = snapshots_.allocate();
    on_allocated_(spare);
    return spare;
  }
  const StateSlot slot = free_own_.extract(free_own_.begin()).value();
  num_holders_[slot] = 1;
  return slot;
}

void StateCache::release(StateSlot slot) {
  if (slot >= pool_.num_running) {
    snapshots_.release(slot);
  } else if (--num_holders_[slot] == 0) {
    free_own_.insert(slot);
  }
}

bool StateCache::fork(SequenceState& parent, SequenceState& child) {
  const bool is_saved = parent.saved_at(parent.settled_) != nullptr;
  if (std::ssize(free_own_) + num_spare() < (is_saved ? 1 : 2)) return false;
  if (!is_saved) parent.saved_.push_back({parent.settled_, std::exchange(parent.own_, take_own())});
  const StateSlot shared = parent.saved_at(parent.settled_)->slot;
  if (shared >= pool_.num_running) {
    snapshots_.share(shared);
  } else {
    ++num_holders_[shared];
  }
  child.own_ = take_own();
  child.settled_ = parent.settled_;
  child.context_length_ = parent.context_length_;
  child.saved_ = {{parent.settled_, shared}};
  ++num_expected_;
  return true;
}

bool StateCache::ask_for_snapshot(SequenceState& state, std::int32_t planned,
                                  std::int32_t length) const {
  if (!has_snapshots() || (length <= planned && state.saved_at(length) == nullptr)) return false;
  state.marks_.insert(length);
  return true;
}

void StateCache::save(SequenceState& state, std::int32_t length) {
  if (num_spare() == 0) return;
  state.saved_.push_back({length, snapshots_.allocate()});
  on_allocated_(state.saved_.back().slot);
}

void StateCache::append(SequenceState& state, std::int32_t start, std::int32_t end, bool shares) {
  // After drafts, it may not be known yet where the token lies. So it may end a block.
  const bool follows_drafts = start > std::exchange(state.settled_, end);
  if (shares && follows_drafts) return save(state, end);
  const std::set<std::int32_t>& marks = state.marks_;
  for (auto mark = marks.upper_bound(start); mark != marks.end() && *mark <= end; ++mark) {
    save(state, *mark);
  }
  const std::int32_t last = end - end % tokens_per_block_;
  if (shares && last > start && last >= state.context_length_ && !marks.contains(last)) {
    save(state, last);
  }
}

void StateCache::append_drafts(SequenceState& state, std::int32_t start, std::int32_t end) {
  for (std::int32_t length = start + 1; length <= end; ++length) save(state, length);
}

void StateCache::roll_back(SequenceState& state, std::int32_t length, StepId last_step) {
  for (; !state.saved_.empty() && state.saved_.back().length > length; state.saved_.pop_back()) {
    if (last_step > collected_) {
      deferred_.emplace_back(last_step, state.saved_.back().slot);
    } else {
      release(state.saved_.back().slot);
    }
  }
}

void StateCache::drop_drafts(SequenceState& state, std::int32_t first, std::int32_t end,
                             StepId last_step) {
  const auto from = std::ranges::upper_bound(state.saved_, end, {}, &SequenceState::Saved::length);
  const std::vector later(from, state.saved_.end());
  state.saved_.erase(from, state.saved_.end());
  roll_back(state, first, last_step);
  for (const auto& [length, slot] : later) state.saved_.push_back({length - (end - first), slot});
  if (state.settled_ > end) state.settled_ -= end - first;
}

void StateCache::add_to_batch(const SequenceState& state, std::int32_t start, std::int32_t end,
                              Batch& batch) {
  std::vector<StateRun>& runs = batch.state_runs;
  const SequenceState::Saved* first = state.saved_at(start);
  StateSlot source = first != nullptr ? first->slot : state.own_;
  if (start == 0) source = kNoState;
  const auto run_to = [&](std::int32_t length, StateSlot slot) {
    if (length <= start || length > end) return;
    const std::int32_t token = runs.empty() ? 0 : runs.back().first_token + runs.back().num_tokens;
    runs.push_back({token, length - start, source, slot});
    start = length;
    source = slot;
  };
  for (const auto& [length, slot] : state.saved_) {
    if (length > state.settled_) run_to(state.settled_, state.own_);
    run_to(length, slot);
  }
  run_to(state.settled_, state.own_);
}

bool StateCache::step_collected(StepId step) {
  collected_ = step;
  const auto is_due = [step](const auto& entry) { return entry.first <= step; };
  for (const auto& entry : deferred_) {
    if (is_due(entry)) release(entry.second);
  }
  return std::erase_if(deferred_, is_due) > 0;
}

// The state at `length` itself is what the next step starts from.
bool StateCache::commit(SequenceState& state, std::int32_t length) {
  const auto is_past = [length](const auto& saved) { return saved.length < length; };
  for (const auto& saved : state.saved_) {
    if (is_past(saved)) release(saved.slot);
  }
  return std::erase_if(state.saved_, is_past) > 0;
}

bool StateCache::publish(SequenceState& state, std::int32_t length, RadixNode* node) {
  const SequenceState::Saved* saved = state.saved_at(length);
  if (saved == nullptr) return false;
  const bool stays = state.marks_.contains(length);
  if (node->snapshot != kNoState) {  // two sequences have wanted it
    snapshots_.reuse(node->snapshot);
    snapshots_.release(node->snapshot);
    return false;
  }
  snapshots_.cache(saved->slot, node);
  if (stays) return true;
  const RadixNode* earlier = std::exchange(state.latest_, node);
  if (earlier != nullptr && earlier->snapshot != kNoState &&
      !snapshots_.was_reused(earlier->snapshot)) {
    snapshots_.uncache(earlier->snapshot);
  }
  return false;
}

// Its own slot is free at once: steps run in order, and no tier touches it. A spare one that a
// fork took waits as the snapshots do.
RadixNode* StateCache::close(SequenceState& state, StepId last_step) {
  if (state.own_ != kNoState) --num_expected_;
  if (state.own_ >= pool_.num_running) {
    state.saved_.push_back({state.settled_, state.own_});
  } else if (state.own_ != kNoState) {
    release(state.own_);
  }
  roll_back(state, 0, last_step);
  RadixNode* latest = std::exchange(state, {}).latest_;
  return latest != nullptr && latest->snapshot != kNoState ? latest : nullptr;
}

void StateCache::uncache_path(RadixNode* pinned_tip) {
  for (const RadixNode* node = pinned_tip; node != nullptr; node = node->parent) {
    if (node->snapshot != kNoState) snapshots_.uncache(node->snapshot);
  }
}

void StateCache::begin_restore(SequenceState& state, std::int32_t length) {
  state.marks_.insert(length);
  save(state, length);
}

void StateCache::add_stats(KvCacheStats& stats) const {
  stats.max_num_state_slots = pool_.size();
  stats.used_num_state_slots =
      pool_.size() - static_cast<std::int32_t>(free_own_.size()) - num_spare();
  stats.num_state_snapshots = snapshots_.num_cached();
}

}  // namespace trtstack
