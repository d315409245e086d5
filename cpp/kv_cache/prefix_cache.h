// Keeps the block pools and the radix tree in step: what is cached where, and what to evict.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kv_cache/block_pool.h"
#include "kv_cache/event_recorder.h"
#include "kv_cache/radix_tree.h"
#include "runtime/runner.h"

namespace trtstack {

struct CacheGroup {
  BlockPool pool;
  std::optional<std::int32_t> window;
  std::int32_t lookahead = 0;
};

// The cached start of some tokens. Valid until the cache is next changed.
struct PrefixMatch {
  std::vector<RadixNode*> path;       // a node for each whole block, to be shared
  RadixNode::Overlap partial;         // the start of one more block, to be copied
  std::int32_t num_tokens = 0;        // of both
  std::int32_t num_known_tokens = 0;  // in whole blocks that the tree has nodes for, usable or not
};

class PrefixCache {
 public:
  PrefixCache(const std::vector<KvPoolInfo>& pools, std::int32_t tokens_per_block,
              bool needs_snapshots)
      : tokens_per_block_(tokens_per_block),
        needs_snapshots_(needs_snapshots),
        tree_(pools.size()) {
    groups_.reserve(pools.size());
    for (const KvPoolInfo& pool : pools)
      groups_.push_back(
          {BlockPool(pool.num_blocks, pool.num_kept_blocks), pool.window, pool.lookahead});
  }

  std::size_t num_groups() const { return groups_.size(); }
  const CacheGroup& group(std::size_t index) const { return groups_[index]; }
  BlockPool& pool(std::size_t group) { return groups_[group].pool; }
  std::int64_t num_nodes() const { return tree_.num_nodes(); }
  void set_recorder(EventRecorder* recorder) { recorder_ = recorder; }
  void record_published(RadixNode& node) {
    if (recorder_ != nullptr) recorder_->on_published(node);
  }

  // The first block of a sequence that its token at `position` attends to.
  std::int32_t first_visible_block(std::size_t group, std::int32_t position) const {
    const auto& window = groups_[group].window;
    return window ? std::max(0, position - *window + 1) / tokens_per_block_ : 0;
  }

  const RadixNode* find_root(const std::string& scope) const { return tree_.find_root(scope); }

  // The longest prefix for which every group has all that the next token attends to, and which
  // ends in a snapshot if the model needs one.
  PrefixMatch find(const std::string& scope, TokenSpan tokens, bool allow_partial) const {
    PrefixMatch match;
    const RadixNode* root = tree_.find_root(scope);
    if (root == nullptr) return match;

    // A gap in a windowed group stops mattering once the window has moved past it.
    std::vector<std::int32_t> after_last_gap(groups_.size(), 0);
    const auto block_size = static_cast<std::size_t>(tokens_per_block_);
    const RadixNode* parent = root;
    for (TokenSpan rest = tokens; rest.size() >= block_size; rest = rest.subspan(block_size)) {
      RadixNode* node = parent->child(rest.first(block_size));
      if (node == nullptr) break;
      match.path.push_back(node);
      const auto depth = static_cast<std::int32_t>(match.path.size());
      match.num_known_tokens = depth * tokens_per_block_;
      bool usable = !needs_snapshots_ || node->snapshot != kNoState;
      for (std::size_t g = 0; g < groups_.size(); ++g) {
        if (node->blocks[g] == kNoBlock) after_last_gap[g] = depth;
        usable &= after_last_gap[g] <= first_visible_block(g, depth * tokens_per_block_);
      }
      if (usable) match.num_tokens = depth * tokens_per_block_;
      parent = node;
    }
    match.path.resize(match.num_tokens / tokens_per_block_);

    if (allow_partial) {
      const TokenSpan rest = tokens.subspan(match.num_tokens);
      const RadixNode* tip = match.path.empty() ? root : match.path.back();
      match.partial = tip->closest_child(rest.first(std::min(rest.size(), block_size - 1)));
      match.num_tokens += match.partial.num_tokens;
    }
    return match;
  }

  // These evict the least recently used block where the pool asks for that. It must have a block
  // available, or a surplus.
  BlockId allocate(std::size_t group) {
    if (pool(group).wants_eviction()) uncache(group, pool(group).oldest_evictable());
    return pool(group).allocate();
  }

  BlockId vacate(std::size_t group) {
    if (pool(group).wants_eviction()) uncache(group, pool(group).oldest_evictable());
    return pool(group).vacate();
  }

  // A pinned node stays in the tree, and so do its ancestors.
  RadixNode* pin_root(const std::string& scope) {
    RadixNode* root = tree_.add_root(scope);
    ++root->pins;
    return root;
  }

  RadixNode* pin_child(RadixNode* parent, TokenSpan tokens) {
    RadixNode* child = tree_.add_child(parent, tokens);
    ++child->pins;
    return child;
  }

  void unpin(RadixNode* node) {
    --node->pins;
    tree_.prune(node);
  }

  void prune(RadixNode* node) { tree_.prune(node); }

  // Caches a held block at a pinned node, in place of what was there.
  void cache(std::size_t group, BlockId id, RadixNode* node) {
    if (node->blocks[group] != kNoBlock) pool(group).detach(node->blocks[group]);
    node->blocks[group] = id;
    pool(group).attach(id, node);
  }

  // Takes a block out of the tree, if it is there.
  void uncache(std::size_t group, BlockId id) {
    RadixNode* node = pool(group).node(id);
    if (node == nullptr) return;
    pool(group).detach(id);
    node->blocks[group] = kNoBlock;
    if (recorder_ != nullptr) recorder_->on_uncached(*node, group);
    tree_.prune(node);
  }

  void uncache_path(RadixNode* pinned_tip) {
    for (const RadixNode* node = pinned_tip; node != nullptr; node = node->parent) {
      for (std::size_t g = 0; g < groups_.size(); ++g) {
        if (node->blocks[g] != kNoBlock) uncache(g, node->blocks[g]);
      }
    }
  }

  void uncache_scope(const std::string& scope) {
    const RadixNode* root = tree_.find_root(scope);
    if (root == nullptr) return;
    std::vector<std::pair<std::size_t, BlockId>> cached;  // first, since uncaching frees nodes
    for (std::vector<const RadixNode*> pending = {root}; !pending.empty();) {
      const RadixNode* node = pending.back();
      pending.pop_back();
      for (const auto& [tokens, child] : node->children) pending.push_back(child.get());
      for (std::size_t g = 0; g < groups_.size(); ++g) {
        if (node->blocks[g] != kNoBlock) cached.emplace_back(g, node->blocks[g]);
      }
    }
    for (const auto& [g, id] : cached) uncache(g, id);
  }

 private:
  std::int32_t tokens_per_block_;
  bool needs_snapshots_;
  std::vector<CacheGroup> groups_;
  RadixTree tree_;
  EventRecorder* recorder_ = nullptr;
};

}  // namespace trtstack
