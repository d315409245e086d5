// A hybrid model's recurrent state: a slot for each running sequence, and snapshots at the ends of
// some whole blocks. Nothing is ever copied: a step starts from any slot, and leaves the state in
// another wherever that is wanted. See docs/internals/scheduler.md.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <vector>

#include "kv_cache/snapshot_pool.h"
#include "trtstack/stats.h"

namespace trtstack {

using StepId = std::uint64_t;  // steps count from 1

// One sequence's states. Only StateCache changes it.
class SequenceState {
  friend class StateCache;

  // A snapshot slot that it holds: the state after `length` tokens is there, or is on its way.
  struct Saved {
    std::int32_t length = 0;
    StateSlot slot = kNoState;
  };

  const Saved* saved_at(std::int32_t length) const;

  // Unless that is saved, it gets the state after the last token that is no draft.
  StateSlot own_ = kNoState;
  std::int32_t settled_ = 0;  // the length at that token
  std::int32_t context_length_ = 0;
  std::vector<Saved> saved_;      // by length
  std::set<std::int32_t> marks_;  // the lengths within its context that are worth a snapshot
  RadixNode* latest_ = nullptr;   // of its latest snapshot after those; on its own path
};

// KvCache makes each call beside its own of that name.
class StateCache {
 public:
  // `prefixes` outlives this. `on_allocated` is told of each snapshot slot that gets a new owner.
  StateCache(const StatePoolInfo& pool, std::int32_t tokens_per_block, PrefixCache& prefixes,
             std::function<void(StateSlot)> on_allocated);

  bool can_open() const { return num_expected_ < pool_.num_running && !free_own_.empty(); }
  // Keeps that many slots from open(), for forks. A negative number gives them back.
  void expect(std::int32_t num_forks) { num_expected_ += num_forks; }
  bool has_snapshots() const { return snapshots_.size() > 0; }
  std::int32_t num_spare() const { return snapshots_.num_available(); }

  // With `shares` false, it leaves no snapshot.
  void open(SequenceState& state, const PrefixMatch& match, std::int32_t context_length,
            bool shares);
  // Both go on from the slot that the parent's state is in, so neither may write to it, and each
  // gets another: a spare one if need be. Returns false, changing nothing, if there are too few.
  bool fork(SequenceState& parent, SequenceState& child);
  // Whether it will leave a snapshot at `length`, room permitting. `planned` tokens have slots.
  bool ask_for_snapshot(SequenceState& state, std::int32_t planned, std::int32_t length) const;
  void append(SequenceState& state, std::int32_t start, std::int32_t end, bool shares);
  // Each token takes a spare slot, so that any of them can be the last to stay.
  void append_drafts(SequenceState& state, std::int32_t start, std::int32_t end);
  // `last_step` is the latest that names the sequence's slots.
  void roll_back(SequenceState& state, std::int32_t length, StepId last_step);
  void drop_drafts(SequenceState& state, std::int32_t first, std::int32_t end, StepId last_step);
  static void add_to_batch(const SequenceState& state, std::int32_t start, std::int32_t end,
                           Batch& batch);

  // These two return whether they freed anything.
  bool step_collected(StepId step);
  bool commit(SequenceState& state, std::int32_t length);
  // The block that ends at `length` has been computed. Returns whether the node got a snapshot
  // that will stay; one past the context gives way to the sequence's next.
  bool publish(SequenceState& state, std::int32_t length, RadixNode* node);
  // Returns the node of its last snapshot past the context, if that is still cached.
  RadixNode* close(SequenceState& state, StepId last_step);
  void uncache_path(RadixNode* pinned_tip);
  void forget_scope(const std::string& scope) { snapshots_.uncache_scope(scope); }

  // For the tiers: a spare slot to load the state at `length` into. publish() and close() follow.
  void begin_restore(SequenceState& state, std::int32_t length);
  static StateSlot restored_slot(const SequenceState& state) { return state.saved_.back().slot; }

  void add_stats(KvCacheStats& stats) const;

 private:
  void save(SequenceState& state, std::int32_t length);
  StateSlot take_own();
  void release(StateSlot slot);

  StatePoolInfo pool_;
  std::int32_t tokens_per_block_;
  std::function<void(StateSlot)> on_allocated_;
  std::set<StateSlot> free_own_;
  std::vector<std::int32_t> num_holders_;  // [running slot]; several only after a fork
  std::int32_t num_expected_ = 0;          // open sequences, and forks to come
  SnapshotPool snapshots_;
  std::vector<std::pair<StepId, StateSlot>> deferred_;
  StepId collected_ = 0;
};

}  // namespace trtstack
