#include "kv_cache/prefix_cache.h"

#include <utility>

namespace trtstack {

PrefixCache::PrefixCache(const std::vector<KvPoolInfo>& pools, std::int32_t tokens_per_block)
    : tokens_per_block_(tokens_per_block), tree_(pools.size()) {
  groups_.reserve(pools.size());
  for (const KvPoolInfo& pool : pools)
    groups_.push_back({BlockPool(pool.num_blocks, pool.num_kept_blocks), pool.window});
}

PrefixMatch PrefixCache::find(const std::string& scope, TokenSpan tokens,
                              bool allow_partial) const {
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
    bool usable = true;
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

BlockId PrefixCache::allocate(std::size_t group) {
  if (pool(group).wants_eviction()) uncache(group, pool(group).oldest_evictable());
  return pool(group).allocate();
}

BlockId PrefixCache::vacate(std::size_t group) {
  if (pool(group).wants_eviction()) uncache(group, pool(group).oldest_evictable());
  return pool(group).vacate();
}

RadixNode* PrefixCache::pin_root(const std::string& scope) {
  RadixNode* root = tree_.add_root(scope);
  ++root->pins;
  return root;
}

RadixNode* PrefixCache::pin_child(RadixNode* parent, TokenSpan tokens) {
  RadixNode* child = tree_.add_child(parent, tokens);
  ++child->pins;
  return child;
}

void PrefixCache::unpin(RadixNode* node) {
  --node->pins;
  tree_.prune(node);
}

void PrefixCache::cache(std::size_t group, BlockId id, RadixNode* node) {
  if (node->blocks[group] != kNoBlock) uncache(group, node->blocks[group]);
  node->blocks[group] = id;
  pool(group).attach(id, node);
}

void PrefixCache::uncache(std::size_t group, BlockId id) {
  RadixNode* node = pool(group).node(id);
  if (node == nullptr) return;
  pool(group).detach(id);
  node->blocks[group] = kNoBlock;
  tree_.prune(node);
}

void PrefixCache::uncache_path(RadixNode* pinned_tip) {
  for (const RadixNode* node = pinned_tip; node != nullptr; node = node->parent) {
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      if (node->blocks[g] != kNoBlock) uncache(g, node->blocks[g]);
    }
  }
}

void PrefixCache::uncache_scope(const std::string& scope) {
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

}  // namespace trtstack
