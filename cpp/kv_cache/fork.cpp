// KvCache's part in beam search: a sequence that starts as a copy of another.
#include <algorithm>
#include <utility>

#include "kv_cache/kv_cache.h"

namespace trtstack {

void KvCache::set_aside(SequenceKv& kv, std::int32_t num_forks, std::int32_t context_length,
                        std::int32_t reserved_length) {
  kv.num_forks_ = num_forks;
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    const std::int32_t shared = prefixes_.group(g).window ? 0 : context_length / tokens_per_block_;
    kv.set_aside_.push_back(num_forks * (blocks_to_reserve(g, reserved_length) - shared));
    charged_[g] += kv.set_aside_.back();
  }
  if (states_) states_->expect(num_forks);
}

void KvCache::free_set_aside(SequenceKv& kv) {
  if (kv.num_forks_ == 0) return;
  for (std::size_t g = 0; g < kv.set_aside_.size(); ++g) charged_[g] -= kv.set_aside_[g];
  if (states_) states_->expect(-kv.num_forks_);
  kv.set_aside_.clear();
  kv.num_forks_ = 0;
  ++room_version_;
}

bool KvCache::fork(SequenceKv& parent, SequenceKv& child) {
  const std::int32_t num_whole = parent.published_ / tokens_per_block_;
  const bool has_tail = parent.committed_ > parent.published_;
  for (std::size_t g = 0; g < parent.tables_.size(); ++g) {
    const auto& [pool, window, lookahead] = prefixes_.group(g);
    const Table& table = parent.tables_[g];
    const std::int32_t cost = std::max(table.reserved, table.num_held()) - (window ? 0 : num_whole);
    if (cost > std::max(0, unreserved_blocks(g)) || (has_tail && pool.num_available() == 0)) {
      return false;
    }
  }
  if (states_ && !states_->fork(parent.state_, child.state_)) return false;

  child.tip_ = parent.tip_;
  ++child.tip_->pins;
  child.length_ = child.committed_ = parent.committed_;
  child.published_ = parent.published_;
  child.copying_ = has_tail;
  child.tables_ = parent.tables_;
  for (std::size_t g = 0; g < child.tables_.size(); ++g) {
    Table& table = child.tables_[g];
    for (auto i = table.first_held; i < table.size(); ++i) {
      prefixes_.pool(g).acquire(table.blocks[i]);
    }
    table.charge = 0;
    table.is_fork = true;
    if (has_tail) table.copy_source = table.blocks.back();
    table.blocks.resize(num_whole);
  }
  grow(child, blocks_for(child.length_));
  return true;
}

}  // namespace trtstack
