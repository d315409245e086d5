// Keeps the block pools and the radix tree in step: what is cached where, and what to evict.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kv_cache/block_pool.h"
#include "kv_cache/radix_tree.h"
#include "runtime/runner.h"

namespace trtstack {

struct CacheGroup {
  BlockPool pool;
  std::optional<std::int32_t> window;
};

// The cached start of some tokens. Valid until the cache is next changed.
struct PrefixMatch {
  std::vector<RadixNode*> path;  // a node for each whole block, to be shared
  RadixNode::Overlap partial;    // the start of one more block, to be copied
  std::int32_t num_tokens = 0;   // of both
};

class PrefixCache {
 public:
  PrefixCache(const std::vector<KvPoolInfo>& pools, std::int32_t tokens_per_block);

  std::size_t num_groups() const { return groups_.size(); }
  const CacheGroup& group(std::size_t index) const { return groups_[index]; }
  BlockPool& pool(std::size_t group) { return groups_[group].pool; }
  std::int64_t num_nodes() const { return tree_.num_nodes(); }

  // The first block of a sequence that its token at `position` attends to.
  std::int32_t first_visible_block(std::size_t group, std::int32_t position) const {
    const auto& window = groups_[group].window;
    return window ? std::max(0, position - *window + 1) / tokens_per_block_ : 0;
  }

  const RadixNode* find_root(const std::string& scope) const { return tree_.find_root(scope); }
  // The longest prefix for which every group has all that the next token attends to.
  PrefixMatch find(const std::string& scope, TokenSpan tokens, bool allow_partial) const;

  // These evict the least recently used block where the pool asks for that. It must have a block
  // available, or a surplus.
  BlockId allocate(std::size_t group);
  BlockId vacate(std::size_t group);

  // A pinned node stays in the tree, and so do its ancestors.
  RadixNode* pin_root(const std::string& scope);
  RadixNode* pin_child(RadixNode* parent, TokenSpan tokens);
  void unpin(RadixNode* node);

  // Caches a held block at a pinned node, in place of what was there.
  void cache(std::size_t group, BlockId id, RadixNode* node);
  // Takes a block out of the tree, if it is there.
  void uncache(std::size_t group, BlockId id);
  void uncache_path(RadixNode* pinned_tip);
  void uncache_scope(const std::string& scope);

 private:
  std::int32_t tokens_per_block_;
  std::vector<CacheGroup> groups_;
  RadixTree tree_;
};

}  // namespace trtstack
