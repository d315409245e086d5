// KvCache's arithmetic of room: what a sequence reserves, and whether one more fits.
#include <algorithm>
#include <limits>
#include <utility>

#include "kv_cache/kv_cache.h"

namespace trtstack {

std::int32_t KvCache::blocks_for(std::int32_t num_tokens) const {
  return num_tokens == 0 ? 0 : (num_tokens - 1) / tokens_per_block_ + 1;
}

// A window needs a block more than it fills, since it seldom starts on a boundary. Tokens that
// cannot be computed apart must not depend on borrowing.
std::int32_t KvCache::blocks_to_reserve(std::size_t group, std::int32_t length) const {
  const auto& [pool, window, lookahead] = prefixes_.group(group);
  if (!window) return blocks_for(length);
  return std::min(blocks_for(length), blocks_for(*window) + blocks_for(lookahead) + 1);
}

std::int32_t KvCache::max_sequence_length() const {
  constexpr std::int32_t kUnbounded = std::numeric_limits<std::int32_t>::max() / 2;
  std::int32_t length = kUnbounded;
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    const std::int32_t size = prefixes_.group(g).pool.size();
    if (blocks_to_reserve(g, length) > size) length = size * tokens_per_block_;
  }
  return length;
}

// In a full group a sequence is charged what it has reserved and not yet taken, so a shared block
// counts once. In a windowed group it will trade shared blocks for its own, so it is charged all.
void KvCache::update_charge(std::size_t group, Table& table) {
  const bool pays_for_source = table.copy_source != kNoBlock && !table.is_fork;
  const std::int32_t charge =
      prefixes_.group(group).window
          ? std::max(table.reserved, table.num_held()) + (pays_for_source ? 1 : 0)
          : std::max(0, table.reserved - table.num_held());
  charged_[group] += charge - std::exchange(table.charge, charge);
}

std::int32_t KvCache::unreserved_blocks(std::size_t group) const {
  const auto& [pool, window, lookahead] = prefixes_.group(group);
  return (window ? pool.size() : pool.num_available()) - charged_[group];
}

void KvCache::add_headroom(const SequenceKv& kv, std::int32_t length) {
  for (std::size_t g = 0; g < kv.tables_.size(); ++g) {
    const Table& table = kv.tables_[g];
    const std::int32_t assured = std::max(table.reserved, table.num_held());
    headroom_[g] += std::max(0, blocks_to_reserve(g, length) - assured);
  }
}

void KvCache::clear_headroom() { std::ranges::fill(headroom_, 0); }

// Past its window, a prompt advances by the blocks that it can borrow for a step. In a pool that is
// reserved to the brim it would take a step for each block, so it waits for a part to be free.
std::int32_t KvCache::blocks_to_spare(std::size_t group, std::int32_t reserved_length) const {
  constexpr std::int32_t kBorrowedPart = 8;
  const auto& [pool, window, lookahead] = prefixes_.group(group);
  if (!window || charged_[group] == 0) return headroom_[group];
  const std::int32_t past_window =
      blocks_for(reserved_length) - blocks_to_reserve(group, reserved_length);
  return std::max(headroom_[group], std::min(past_window, pool.size() / kBorrowedPart));
}

bool KvCache::fits(const PrefixMatch& match, std::int32_t reserved_length) const {
  const auto num_shared = static_cast<std::int32_t>(match.path.size());
  const std::int32_t num_copies = match.partial.node != nullptr ? 1 : 0;
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    const auto& [pool, window, lookahead] = prefixes_.group(g);
    std::int32_t revived = 0;  // evictable now, held from here on
    for (auto i = prefixes_.first_visible_block(g, match.num_tokens); i < num_shared; ++i) {
      if (!pool.is_held(match.path[i]->blocks[g])) ++revived;
    }
    if (num_copies > 0 && !pool.is_held(match.partial.node->blocks[g])) ++revived;

    const std::int32_t reserved = blocks_to_reserve(g, reserved_length);
    const std::int32_t cost = window ? reserved + num_copies : reserved - num_shared + revived;
    if (cost + blocks_to_spare(g, reserved_length) > unreserved_blocks(g) ||
        revived + num_copies > pool.num_available()) {
      return false;
    }
  }
  return true;
}

}  // namespace trtstack
