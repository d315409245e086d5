// KvCache's part in a fetch from the tiers: blocks to load into, and then a place in the tree.
#include <utility>

#include "kv_cache/kv_cache.h"

namespace trtstack {

bool KvCache::begin_restore(SequenceKv& kv, const std::string& scope, const PrefixMatch& match,
                            std::int32_t num_blocks, std::int32_t reserved_length) {
  if (!fits(match, reserved_length) || (states_ && states_->num_spare() == 0)) return false;
  const std::int32_t length = num_blocks * tokens_per_block_;
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    // A window's reservation may still be waiting for a step to be collected.
    const auto& [pool, window, lookahead] = prefixes_.group(g);
    if (window && num_blocks - first_visible_block(g, length) > pool.num_available()) return false;
  }
  adopt(kv, scope, match, reserved_length);
  for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
    Table& table = kv.tables_[g];
    for (; table.first_held < first_visible_block(g, length); ++table.first_held) {
      if (table.num_held() == 0) {
        table.blocks.push_back(kReleasedBlock);
      } else {
        prefixes_.pool(g).release(std::exchange(table.blocks[table.first_held], kReleasedBlock));
      }
    }
    while (table.size() < num_blocks) table.blocks.push_back(allocate(g));
    update_charge(g, table);
  }
  if (states_) states_->begin_restore(kv.state_, length);
  return true;
}

BlockId KvCache::restored_block(const SequenceKv& kv, std::size_t group, std::int32_t block) const {
  if (group != state_group()) return kv.tables_[group].blocks[block];
  return block + 1 == kv.tables_.front().size() ? StateCache::restored_slot(kv.state_)
                                                : kReleasedBlock;
}

void KvCache::end_restore(SequenceKv& kv, TokenSpan tokens) {
  for (; kv.published_ < std::ssize(tokens); kv.published_ += tokens_per_block_) {
    RadixNode* node =
        prefixes_.pin_child(kv.tip_, tokens.subspan(kv.published_, tokens_per_block_));
    prefixes_.unpin(std::exchange(kv.tip_, node));
    for (std::size_t g = 0; g < prefixes_.num_groups(); ++g) {
      const BlockId own = kv.tables_[g].blocks[kv.published_ / tokens_per_block_];
      if (own != kReleasedBlock && node->blocks[g] == kNoBlock) prefixes_.cache(g, own, node);
    }
    announce(kv, kv.published_ + tokens_per_block_, BlockOrigin::kRestored);
  }
  release_all(kv);
}

}  // namespace trtstack
