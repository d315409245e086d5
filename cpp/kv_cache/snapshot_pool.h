// The slots for snapshots of recurrent state: who holds them, where each is cached, and which to
// hand out next.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "kv_cache/prefix_cache.h"

namespace trtstack {

// As a block is, a slot is held, evictable or free. Few snapshots fit, and each sequence keeps
// making new ones, so those that were reused are evicted last while they fill at most half.
class SnapshotPool {
 public:
  // The ids start at `first`. `prefixes` outlives this.
  SnapshotPool(StateSlot first, std::int32_t size, PrefixCache& prefixes)
      : first_(first), slots_(size), prefixes_(prefixes) {
    for (StateSlot id = first; id < first + size; ++id) free_.insert(free_.end(), id);
  }

  std::int32_t size() const { return static_cast<std::int32_t>(slots_.size()); }
  std::int32_t num_cached() const { return num_cached_; }
  std::int32_t num_available() const {
    return static_cast<std::int32_t>(free_.size() + evictable_[0].size() + evictable_[1].size());
  }

  // The lowest free id, after an eviction if need be. One must be available.
  StateSlot allocate() {
    if (free_.empty()) {
      const bool takes_reused = evictable_[0].empty() || 2 * std::ssize(evictable_[1]) > size();
      uncache(evictable_[takes_reused ? 1 : 0].begin()->second);
    }
    const StateSlot id = free_.extract(free_.begin()).value();
    at(id) = {.references = 1};
    return id;
  }

  // Adds a reference to a cached snapshot, which counts as reused from here on.
  void reuse(StateSlot id) {
    Slot& slot = at(id);
    if (slot.references++ == 0) queue_of(slot).erase({slot.released_at, id});
    slot.was_reused = true;
  }
  void share(StateSlot id) { ++at(id).references; }  // a held slot
  bool was_reused(StateSlot id) { return at(id).was_reused; }

  void release(StateSlot id) {
    Slot& slot = at(id);
    if (--slot.references > 0) return;
    if (slot.node == nullptr) {
      free_.insert(id);
    } else {
      slot.released_at = ++num_releases_;
      queue_of(slot).emplace(slot.released_at, id);
    }
  }

  // A held slot, at a pinned node that has no snapshot.
  void cache(StateSlot id, RadixNode* node) {
    at(id).node = node;
    node->snapshot = id;
    ++num_cached_;
  }

  // Takes a snapshot out of the tree, if it is there.
  void uncache(StateSlot id) {
    Slot& slot = at(id);
    RadixNode* node = std::exchange(slot.node, nullptr);
    if (node == nullptr) return;
    --num_cached_;
    if (slot.references == 0) {
      queue_of(slot).erase({slot.released_at, id});
      free_.insert(id);
    }
    node->snapshot = kNoState;
    prefixes_.prune(node);
  }

  void uncache_scope(const std::string& scope) {
    for (StateSlot id = first_; id < first_ + size(); ++id) {
      const RadixNode* node = at(id).node;
      while (node != nullptr && node->parent != nullptr) node = node->parent;
      if (node != nullptr && *node->scope == scope) uncache(id);
    }
  }

 private:
  struct Slot {
    RadixNode* node = nullptr;
    std::int32_t references = 0;
    bool was_reused = false;
    std::uint64_t released_at = 0;
  };
  using OldestFirst = std::set<std::pair<std::uint64_t, StateSlot>>;

  Slot& at(StateSlot id) { return slots_[id - first_]; }
  OldestFirst& queue_of(const Slot& slot) { return evictable_[slot.was_reused ? 1 : 0]; }

  StateSlot first_;
  std::vector<Slot> slots_;
  PrefixCache& prefixes_;
  std::set<StateSlot> free_;
  std::array<OldestFirst, 2> evictable_;  // never reused, and reused
  std::uint64_t num_releases_ = 0;
  std::int32_t num_cached_ = 0;
};

}  // namespace trtstack
