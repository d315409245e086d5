#include "kv_cache/radix_tree.h"

#include <iterator>
#include <utility>

namespace trtstack {
namespace {

bool is_unused(const RadixNode& node) {
  return node.pins == 0 && node.children.empty() && node.snapshot == kNoState &&
         std::ranges::all_of(node.blocks, [](BlockId id) { return id == kNoBlock; });
}

}  // namespace

std::int32_t common_prefix_length(TokenSpan a, TokenSpan b) {
  return static_cast<std::int32_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

RadixNode* RadixNode::child(TokenSpan tokens) const {
  const auto found = children.find(tokens);
  return found == children.end() ? nullptr : found->second.get();
}

RadixNode::Overlap RadixNode::closest_child(TokenSpan tokens) const {
  Overlap best;
  const auto consider = [&](const Children::value_type& candidate) {
    const std::int32_t shared = common_prefix_length(candidate.first, tokens);
    if (shared > best.num_tokens && candidate.second->is_complete()) {
      best = {candidate.second.get(), shared};
    }
  };
  const auto after = children.lower_bound(tokens);
  if (after != children.end()) consider(*after);
  if (after != children.begin()) consider(*std::prev(after));
  return best;
}

// Without recursion: a tree is as deep as a sequence has blocks.
RadixTree::~RadixTree() {
  std::vector<std::unique_ptr<RadixNode>> pending;
  pending.reserve(roots_.size());
  for (auto& [scope, root] : roots_) pending.push_back(std::move(root));
  while (!pending.empty()) {
    const std::unique_ptr<RadixNode> node = std::move(pending.back());
    pending.pop_back();
    for (auto& [tokens, child] : node->children) pending.push_back(std::move(child));
  }
}

RadixNode* RadixTree::find_root(const std::string& scope) const {
  const auto found = roots_.find(scope);
  return found == roots_.end() ? nullptr : found->second.get();
}

RadixNode* RadixTree::add_root(const std::string& scope) {
  if (RadixNode* root = find_root(scope)) return root;
  const auto added = roots_.emplace(scope, make_node()).first;
  added->second->scope = &added->first;
  return added->second.get();
}

RadixNode* RadixTree::add_child(RadixNode* parent, TokenSpan tokens) {
  if (RadixNode* child = parent->child(tokens)) return child;
  const auto edge =
      parent->children.emplace(Tokens(tokens.begin(), tokens.end()), make_node()).first;
  edge->second->parent = parent;
  edge->second->edge = edge;
  edge->second->scope = parent->scope;
  return edge->second.get();
}

void RadixTree::prune(RadixNode* node) {
  while (node != nullptr && is_unused(*node)) {
    RadixNode* parent = node->parent;
    if (parent != nullptr) {
      parent->children.erase(node->edge);
    } else {
      roots_.erase(roots_.find(*node->scope));
    }
    --num_nodes_;
    node = parent;
  }
}

std::unique_ptr<RadixNode> RadixTree::make_node() {
  auto node = std::make_unique<RadixNode>();
  node->blocks.assign(num_groups_, kNoBlock);
  ++num_nodes_;
  return node;
}

}  // namespace trtstack
