#include "kv_cache/event_recorder.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kv_cache/tiers/block_key.h"

namespace trtstack {
namespace {

constexpr std::size_t kMostStreams = 32;  // the bits of RadixNode::in_events.streams

// It follows the keys of the tree, so blocks that the tree keeps apart have different hashes.
std::uint64_t event_hash_of(const RadixNode& node, std::optional<std::uint64_t> parent_hash) {
  Digest link{};
  if (parent_hash) {
    std::memcpy(link.data(), &*parent_hash, sizeof *parent_hash);
  } else {
    link = scope_link(link, *node.scope);
  }
  link = block_link(link, node.edge->first);
  std::uint64_t hash = 0;
  std::memcpy(&hash, link.data(), sizeof hash);
  return hash;
}

}  // namespace

EventRecorder::EventRecorder(const std::vector<KvPoolInfo>& pools, std::int32_t max_seq_len,
                             OwnerOf owner_of, TokenOf token_of)
    : owner_of_(std::move(owner_of)), token_of_(std::move(token_of)) {
  for (std::size_t group = 0; group < pools.size() && streams_.size() < kMostStreams; ++group) {
    const std::int32_t window = std::min(pools[group].window.value_or(max_seq_len), max_seq_len);
    if (std::ranges::count(streams_, window, &Stream::window_size) > 0) continue;
    streams_.push_back({.group = group, .window_size = window});
    streams_.back().add(KvCacheCreatedData{pools[group].num_blocks});
  }
}

void EventRecorder::on_published(RadixNode& node) {
  const std::optional<KvCacheOwner> owner = owner_of_(*node.scope);
  if (!owner) return;
  std::optional<std::uint64_t> parent_hash;
  if (node.parent->parent != nullptr) parent_hash = node.parent->in_events.hash;
  node.in_events.hash = event_hash_of(node, parent_hash);

  for (std::size_t i = 0; i < streams_.size(); ++i) {
    Stream& stream = streams_[i];
    if (node.blocks[stream.group] == kNoBlock || (node.in_events.streams >> i & 1U) != 0) continue;
    node.in_events.streams |= 1U << i;
    auto* run = stream.latest<KvCacheStoredData>();
    if (run == nullptr || run->blocks.back().block_hash != parent_hash) {
      run = stream.add(KvCacheStoredData{.parent_hash = parent_hash, .owner = *owner});
    }
    Tokens tokens = node.edge->first;
    std::ranges::transform(tokens, tokens.begin(), token_of_);
    run->blocks.push_back({node.in_events.hash, std::move(tokens)});
  }
}

void EventRecorder::on_uncached(RadixNode& node, std::size_t group) {
  for (std::size_t i = 0; i < streams_.size(); ++i) {
    Stream& stream = streams_[i];
    if (stream.group != group || (node.in_events.streams >> i & 1U) == 0) continue;
    node.in_events.streams &= ~(1U << i);
    auto* run = stream.latest<KvCacheRemovedData>();
    if (run == nullptr) run = stream.add(KvCacheRemovedData{});
    run->block_hashes.push_back(node.in_events.hash);
  }
}

std::vector<KvCacheEvent> EventRecorder::take() {
  std::vector<KvCacheEvent> taken;
  for (Stream& stream : streams_) {
    for (KvCacheEvent& event : stream.events) {
      event.event_id = next_id_++;
      taken.push_back(std::move(event));
    }
    stream.events.clear();
  }
  return taken;
}

}  // namespace trtstack
