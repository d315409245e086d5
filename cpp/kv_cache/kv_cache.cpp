#include "kv_cache/kv_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace trtstack {

KvCache::KvCache(const std::vector<KvPoolInfo>& pools, std::int32_t tokens_per_block,
                 bool enable_partial_reuse, const StatePoolInfo& state_pool)
    : tokens_per_block_(tokens_per_block),
      enable_partial_reuse_(enable_partial_reuse),
      prefixes_(pools, tokens_per_block, state_pool.size() > 0),
      charged_(pools.size(), 0),
      headroom_(pools.size(), 0) {
  if (state_pool.size() == 0) return;
  if (enable_partial_reuse) {
    throw std::invalid_argument(
        "enable_partial_reuse is not supported for a model with recurrent layers, whose state is "
        "cached only at the ends of whole blocks");
  }
  states_.emplace(state_pool, tokens_per_block, prefixes_, [this](StateSlot slot) {
    if (observer_ != nullptr) observer_->on_allocated(state_group(), slot);
  });
}

// Opening

std::int32_t KvCache::reusable_length(std::int32_t prefix_length) const {
  return enable_partial_reuse_ ? prefix_length : prefix_length - prefix_length % tokens_per_block_;
}

std::int32_t KvCache::forkable_length(std::int32_t prefix_length) const {
  if (!states_) return prefix_length;
  return has_snapshots() ? reusable_length(prefix_length) : 0;
}

bool KvCache::ask_to_share(SequenceKv& kv, std::int32_t length) {
  return kv.committed_ < length &&
         (!states_ || states_->ask_for_snapshot(kv.state_, kv.length_, length));
}

PrefixMatch KvCache::find(const CacheScope& scope, TokenSpan tokens) const {
  return scope ? prefixes_.find(*scope, tokens, enable_partial_reuse_) : PrefixMatch{};
}

// No token is negative, so the mark after a part of a block keeps every other request from it.
Tokens KvCache::private_edge(TokenSpan tokens, RequestId request) const {
  Tokens edge(tokens.begin(), tokens.end());
  if (std::ssize(edge) == tokens_per_block_) return edge;
  edge.insert(edge.end(),
              {-1, static_cast<TokenId>(request >> 32U), static_cast<TokenId>(request)});
  return edge;
}

PrefixMatch KvCache::find_again(const CacheScope& scope, TokenSpan tokens,
                                RequestId request) const {
  PrefixMatch match = find(scope, tokens.first(tokens.size() - 1));
  const TokenSpan last = tokens.subspan(match.num_tokens);
  if (!scope || last.size() == 1 || std::ssize(last) > tokens_per_block_ || enable_partial_reuse_ ||
      states_) {
    return match;
  }
  const RadixNode* tip = match.path.empty() ? prefixes_.find_root(*scope) : match.path.back();
  RadixNode* node = tip != nullptr ? tip->child(private_edge(last, request)) : nullptr;
  if (node != nullptr && node->is_complete()) {
    match.partial = {node, static_cast<std::int32_t>(last.size()) - 1};
    match.num_tokens += match.partial.num_tokens;
  }
  return match;
}

bool KvCache::open(SequenceKv& kv, const CacheScope& scope, PrefixMatch match,
                   std::int32_t context_length, std::int32_t reserved_length) {
  if (states_ && !states_->can_open()) return false;
  if (!fits(match, reserved_length)) {
    if (match.partial.node == nullptr) return false;
    match.num_tokens -= std::exchange(match.partial, {}).num_tokens;
    if (!fits(match, reserved_length)) return false;
  }
  adopt(kv, scope, match, reserved_length);
  grow(kv, blocks_for(match.num_tokens));
  if (states_) states_->open(kv.state_, match, context_length, scope.has_value());

  const auto num_groups = static_cast<std::int64_t>(kv.tables_.size());
  const std::int32_t reused = blocks_for(match.num_tokens);
  count(kv, &BlockCounts::shared, std::ssize(match.path) * num_groups);
  count(kv, &BlockCounts::reused, reused * num_groups);
  count(kv, &BlockCounts::missed, (blocks_for(context_length) - reused) * num_groups);
  return true;
}

void KvCache::adopt(SequenceKv& kv, const CacheScope& scope, const PrefixMatch& match,
                    std::int32_t reserved_length) {
  if (!match.path.empty()) {
    kv.tip_ = match.path.back();
    ++kv.tip_->pins;
  } else if (scope) {
    kv.tip_ = prefixes_.pin_root(*scope);
  }
  kv.tables_.resize(prefixes_.num_groups());
  kv.length_ = kv.committed_ = match.num_tokens;
  kv.published_ = match.num_tokens - match.partial.num_tokens;
  kv.copying_ = match.partial.node != nullptr;
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    Table& table = kv.tables_[g];
    table.reserved = blocks_to_reserve(g, reserved_length);
    table.first_held = prefixes_.first_visible_block(g, match.num_tokens);
    table.blocks.assign(table.first_held, kReleasedBlock);
    for (std::size_t i = table.first_held; i < match.path.size(); ++i) {
      table.blocks.push_back(match.path[i]->blocks[g]);
      prefixes_.pool(g).acquire(table.blocks.back());
    }
    if (kv.copying_) {
      table.copy_source = match.partial.node->blocks[g];
      prefixes_.pool(g).acquire(table.copy_source);
    }
  }
}

// Stepping

BlockId KvCache::allocate(std::size_t group) {
  const BlockId id = prefixes_.allocate(group);
  if (observer_ != nullptr) observer_->on_allocated(group, id);
  return id;
}

void KvCache::grow(SequenceKv& kv, std::int32_t num_blocks) {
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    Table& table = kv.tables_[g];
    count(kv, &BlockCounts::allocated, num_blocks - table.size());
    while (table.size() < num_blocks) table.blocks.push_back(allocate(g));
    update_charge(g, table);
  }
  kv.slots_ = num_blocks * tokens_per_block_;
}

std::int32_t KvCache::append(SequenceKv& kv, std::int32_t wanted) {
  const std::int32_t granted = add_slots(kv, wanted);
  if (states_ && granted > 0) {
    states_->append(kv.state_, kv.length_ - granted, kv.length_, kv.tip_ != nullptr);
  }
  return granted;
}

std::int32_t KvCache::append_drafts(SequenceKv& kv, std::int32_t wanted) {
  if (!states_) return add_slots(kv, wanted);
  const std::int32_t granted = add_slots(kv, std::min(wanted, states_->num_spare()));
  states_->append_drafts(kv.state_, kv.length_ - granted, kv.length_);
  return granted;
}

std::int32_t KvCache::add_slots(SequenceKv& kv, std::int32_t wanted) {
  if (kv.length_ + wanted > kv.slots_) {
    std::int32_t num_blocks = blocks_for(kv.length_ + wanted);
    for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
      const Table& table = kv.tables_[g];
      const std::int32_t allowed =
          std::max(0, table.reserved - table.num_held()) + std::max(0, unreserved_blocks(g));
      const std::int32_t available = prefixes_.pool(g).num_available();
      num_blocks = std::min(num_blocks, table.size() + std::min(allowed, available));
    }
    grow(kv, num_blocks);
  }
  const std::int32_t granted = std::min(wanted, kv.slots_ - kv.length_);
  kv.length_ += granted;
  return granted;
}

void KvCache::roll_back(SequenceKv& kv, std::int32_t length) {
  const std::int32_t num_blocks = blocks_for(length);
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    Table& table = kv.tables_[g];
    for (; table.size() > num_blocks; table.blocks.pop_back()) {
      release_after_steps(kv, g, table.blocks.back());
    }
    update_charge(g, table);
  }
  if (states_) {
    states_->roll_back(kv.state_, length, kv.last_step_);
    ++room_version_;
  }
  kv.length_ = length;
  kv.slots_ = num_blocks * tokens_per_block_;
}

void KvCache::drop_drafts(SequenceKv& kv, std::int32_t first, std::int32_t end) {
  if (states_) states_->drop_drafts(kv.state_, first, end, kv.last_step_);
  roll_back(kv, kv.length_ - (end - first));
}

bool KvCache::make_room_ahead(SequenceKv& kv, std::int32_t count) {
  const std::int32_t granted = add_slots(kv, count);
  kv.length_ -= granted;
  return granted == count;
}

// Blocks behind the slice's window are left out, so that commit() may release them at once.
void KvCache::add_to_batch(SequenceKv& kv, std::int32_t start, StepId step, Batch& batch,
                           std::int32_t num_unjudged) const {
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    const Table& table = kv.tables_[g];
    const std::int32_t first_visible = prefixes_.first_visible_block(g, start - num_unjudged);
    std::vector<BlockId>& out = batch.block_tables[g];
    out.insert(out.end(), first_visible, kReleasedBlock);
    out.insert(out.end(), table.blocks.begin() + first_visible, table.blocks.end());
    if (kv.copying_ && kv.last_step_ == 0) {
      batch.block_copies.push_back({static_cast<std::int32_t>(g), table.copy_source,
                                    table.blocks[kv.published_ / tokens_per_block_]});
    }
  }
  if (states_) StateCache::add_to_batch(kv.state_, start, kv.length_, batch);
  kv.last_step_ = step;
  kv.follows_drafts_ = num_unjudged > 0;
}

void KvCache::step_collected(StepId step) {
  collected_ = step;
  const auto is_due = [step](const DeferredRelease& entry) { return entry.step <= step; };
  for (const DeferredRelease& entry : deferred_) {
    if (is_due(entry)) prefixes_.pool(entry.group).release(entry.block);
  }
  if (std::erase_if(deferred_, is_due) > 0) ++room_version_;
  if (states_ && states_->step_collected(step)) ++room_version_;
}

void KvCache::commit(SequenceKv& kv, TokenSpan tokens) {
  kv.committed_ = static_cast<std::int32_t>(tokens.size());
  while (kv.tip_ != nullptr && kv.published_ + tokens_per_block_ <= kv.committed_) {
    publish_block(kv, tokens.subspan(kv.published_, tokens_per_block_));
  }
  release_unneeded(kv);
  if (states_ && states_->commit(kv.state_, kv.committed_)) ++room_version_;
}

// Where two sequences have computed the same block, both end up with one copy of it.
void KvCache::publish_block(SequenceKv& kv, TokenSpan block_tokens) {
  RadixNode* node = prefixes_.pin_child(kv.tip_, block_tokens);
  prefixes_.unpin(std::exchange(kv.tip_, node));
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    BlockId& own = kv.tables_[g].blocks[kv.published_ / tokens_per_block_];
    prefixes_.uncache(g, own);  // it may have been published as a tail
    const BlockId other = node->blocks[g];
    if (other != kNoBlock && prefixes_.pool(g).is_held(other)) {
      prefixes_.pool(g).acquire(other);
      release_after_steps(kv, g, std::exchange(own, other));
    } else {
      prefixes_.cache(g, own, node);
    }
  }
  kv.published_ += tokens_per_block_;
  announce(kv, kv.published_, BlockOrigin::kComputed);
}

// The sequence's tip has just got its blocks, and ends at `length`.
void KvCache::announce(SequenceKv& kv, std::int32_t length, BlockOrigin origin) {
  const bool has_snapshot = states_ && states_->publish(kv.state_, length, kv.tip_);
  prefixes_.record_published(*kv.tip_);
  if (observer_ == nullptr) return;
  observer_->on_published(*kv.tip_, origin);
  if (has_snapshot) observer_->on_snapshot(*kv.tip_, origin);
}

void KvCache::release_unneeded(SequenceKv& kv) {
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    if (!kv.copying_ && !prefixes_.group(g).window) continue;
    Table& table = kv.tables_[g];
    if (kv.copying_) prefixes_.pool(g).release(std::exchange(table.copy_source, kNoBlock));
    const std::int32_t first_visible = prefixes_.first_visible_block(g, kv.committed_);
    for (; table.first_held < first_visible; ++table.first_held) {
      const BlockId block = std::exchange(table.blocks[table.first_held], kReleasedBlock);
      kv.follows_drafts_ ? release_after_steps(kv, g, block) : prefixes_.pool(g).release(block);
    }
    const std::int32_t old_charge = table.charge;
    update_charge(g, table);
    if (kv.copying_ || table.charge < old_charge) ++room_version_;
  }
  kv.copying_ = false;
}

// The sequence may go on writing to the block: only later slots change.
void KvCache::publish_tail(SequenceKv& kv, TokenSpan tokens, std::optional<RequestId> request) {
  if (kv.tip_ == nullptr || kv.copying_ || kv.committed_ == kv.published_) return;
  if (states_ || (!enable_partial_reuse_ && !request)) return;
  const TokenSpan tail = tokens.subspan(kv.published_, kv.committed_ - kv.published_);
  const Tokens edge =
      enable_partial_reuse_ ? Tokens(tail.begin(), tail.end()) : private_edge(tail, *request);
  if (kv.tip_->closest_child(edge).num_tokens == std::ssize(edge)) return;
  RadixNode* node = prefixes_.pin_child(kv.tip_, edge);
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    const BlockId own = kv.tables_[g].blocks[kv.published_ / tokens_per_block_];
    prefixes_.uncache(g, own);
    prefixes_.cache(g, own, node);
  }
  prefixes_.unpin(node);
}

// Closing

void KvCache::close(SequenceKv& kv, TokenSpan tokens) {
  publish_tail(kv, tokens);
  release_all(kv);
}

void KvCache::discard(SequenceKv& kv) {
  if (kv.tip_ != nullptr) prefixes_.uncache_path(kv.tip_);
  if (states_) states_->uncache_path(kv.tip_);
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    const Table& table = kv.tables_[g];
    for (auto i = table.first_held; i < table.size(); ++i) prefixes_.uncache(g, table.blocks[i]);
    if (kv.copying_) prefixes_.uncache(g, table.copy_source);
  }
  release_all(kv);
}

void KvCache::forget_scope(const std::string& scope) {
  prefixes_.uncache_scope(scope);
  if (states_) states_->forget_scope(scope);
}

// Last block first: eviction follows the order of release, and so takes leaves before parents.
void KvCache::release_all(SequenceKv& kv) {
  free_set_aside(kv);
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    const Table& table = kv.tables_[g];
    if (kv.copying_) release_after_steps(kv, g, table.copy_source);
    for (auto i = table.size(); i-- > table.first_held;)
      release_after_steps(kv, g, table.blocks[i]);
    charged_[g] -= table.charge;
  }
  RadixNode* last = states_ ? states_->close(kv.state_, kv.last_step_) : nullptr;
  if (last != nullptr && observer_ != nullptr)
    observer_->on_snapshot(*last, BlockOrigin::kComputed);
  if (kv.tip_ != nullptr) prefixes_.unpin(kv.tip_);
  const BlockCounts counts = kv.counts_;
  kv = SequenceKv();
  kv.counts_ = counts;
  ++room_version_;
}

void KvCache::release_after_steps(const SequenceKv& kv, std::size_t group, BlockId block) {
  if (kv.last_step_ > collected_) {
    deferred_.push_back({kv.last_step_, group, block});
  } else {
    prefixes_.pool(group).release(block);
    ++room_version_;
  }
}

// A few at a time, since steps wait meanwhile.
bool KvCache::shrink(const std::function<void(std::int32_t, BlockId)>& give_back) {
  constexpr std::int32_t kMostBlocks = 8;
  std::int32_t count = 0;
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    for (; count < kMostBlocks && prefixes_.pool(g).has_surplus(); ++count) {
      const BlockId id = prefixes_.vacate(g);
      if (observer_ != nullptr) observer_->on_allocated(g, id);
      give_back(static_cast<std::int32_t>(g), id);
    }
  }
  return count > 0;
}

// Statistics

void KvCache::count(SequenceKv& kv, std::int64_t BlockCounts::* counter, std::int64_t blocks) {
  kv.counts_.*counter += blocks;
  totals_.*counter += blocks;
}

KvCacheStats KvCache::stats() const {
  KvCacheStats stats{.tokens_per_block = tokens_per_block_,
                     .alloc_total_blocks = totals_.allocated + totals_.shared,
                     .alloc_new_blocks = totals_.allocated,
                     .reused_blocks = totals_.reused,
                     .missed_blocks = totals_.missed};
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    stats.max_num_blocks += prefixes_.group(g).pool.size();
    stats.free_num_blocks += prefixes_.group(g).pool.num_available();
  }
  if (states_) states_->add_stats(stats);
  stats.used_num_blocks = stats.max_num_blocks - stats.free_num_blocks;
  if (const std::int64_t lookups = totals_.reused + totals_.missed; lookups > 0) {
    stats.cache_hit_rate = static_cast<float>(totals_.reused) / static_cast<float>(lookups);
  }
  return stats;
}

}  // namespace trtstack
