// Token prefixes, a block's worth on each edge. One tree for each scope that may share KV.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kv_cache/block_pool.h"

namespace trtstack {

using TokenSpan = std::span<const TokenId>;

std::int32_t common_prefix_length(TokenSpan a, TokenSpan b);

struct RadixNode {
  struct Lexicographic {
    using is_transparent = void;
    bool operator()(TokenSpan a, TokenSpan b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };
  // Ordered, so that the child which shares most with some tokens lies next to their place.
  using Children = std::map<Tokens, std::unique_ptr<RadixNode>, Lexicographic>;

  RadixNode* parent = nullptr;
  Children::iterator edge;             // this node among its parent's children
  const std::string* scope = nullptr;  // its root's
  Children children;                   // one with less than a block of tokens is a leaf
  std::vector<BlockId> blocks;         // [KV group]; kNoBlock where not cached
  StateSlot snapshot = kNoState;       // the recurrent state after its last token
  std::int32_t pins = 0;               // open sequences that will publish below this node

  // Set by the tiers, if there are any, when a whole block is published.
  struct {
    std::array<std::byte, 32> link{};  // see tiers/block_key.h
    std::chrono::steady_clock::time_point offered_at;
  } in_tiers;

  // Set by the EventRecorder, if there is one.
  struct {
    std::uint64_t hash = 0;
    std::uint32_t streams = 0;  // a bit for each that has called it stored, and not yet removed
  } in_events;

  bool is_complete() const { return std::ranges::find(blocks, kNoBlock) == blocks.end(); }
  RadixNode* child(TokenSpan tokens) const;

  struct Overlap {
    RadixNode* node = nullptr;
    std::int32_t num_tokens = 0;
  };
  // The child that starts with most of `tokens`, if it is complete.
  Overlap closest_child(TokenSpan tokens) const;
};

// Owns the nodes. A node lives while it has a child, a block, a snapshot or a pin.
class RadixTree {
 public:
  explicit RadixTree(std::size_t num_groups) : num_groups_(num_groups) {}
  RadixTree(const RadixTree&) = delete;
  RadixTree& operator=(const RadixTree&) = delete;
  ~RadixTree();

  RadixNode* find_root(const std::string& scope) const;
  // These return the node that is already there, if any.
  RadixNode* add_root(const std::string& scope);
  RadixNode* add_child(RadixNode* parent, TokenSpan tokens);
  // Removes the node if nothing keeps it alive, and then its ancestors likewise.
  void prune(RadixNode* node);

  std::int64_t num_nodes() const { return num_nodes_; }

 private:
  std::unique_ptr<RadixNode> make_node();

  std::size_t num_groups_;
  std::map<std::string, std::unique_ptr<RadixNode>> roots_;
  std::int64_t num_nodes_ = 0;
};

}  // namespace trtstack
