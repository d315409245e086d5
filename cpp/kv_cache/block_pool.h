// The blocks of one KV group: who holds them, and which to hand out next.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

#include "runtime/batch.h"

namespace trtstack {

struct RadixNode;

inline constexpr BlockId kNoBlock = -1;

// A block is held (it has references), evictable (no references, but cached at a node) or free.
// It is resident, and takes memory, from when it is handed out until it is vacated. Only held
// blocks make more than `num_kept` resident.
class BlockPool {
 public:
  BlockPool(std::int32_t num_blocks, std::int32_t num_kept);

  std::int32_t size() const { return static_cast<std::int32_t>(blocks_.size()); }
  std::int32_t num_available() const { return size() - num_held_; }  // free or evictable
  // Whether the next block should come from the cache, rather than take more memory.
  bool wants_eviction() const {
    return recycled_.empty() && oldest_ != kNoBlock && num_resident() >= num_kept_;
  }
  bool has_surplus() const { return num_resident() > std::max(num_kept_, num_held_); }
  // The evictable block that was released longest ago, or kNoBlock.
  BlockId oldest_evictable() const { return oldest_; }

  // Takes the lowest free id, a resident one if there is any. One must be free.
  BlockId allocate();
  // A free, resident block stops being resident. There must be one.
  BlockId vacate();
  // Adds a reference to a block that is held or evictable.
  void acquire(BlockId id);
  void release(BlockId id);
  bool is_held(BlockId id) const { return blocks_[id].references > 0; }

  // Where the block is cached, or null.
  RadixNode* node(BlockId id) const { return blocks_[id].node; }
  void attach(BlockId id, RadixNode* node) { blocks_[id].node = node; }  // a held block
  void detach(BlockId id);  // a cached block; an evictable one becomes free

 private:
  struct Block {
    RadixNode* node = nullptr;
    std::int32_t references = 0;
    BlockId older = kNoBlock;  // neighbours among the evictable blocks
    BlockId newer = kNoBlock;
  };

  using LowestFirst = std::priority_queue<BlockId, std::vector<BlockId>, std::greater<>>;

  std::int32_t num_resident() const {
    return first_untouched_ - static_cast<std::int32_t>(vacated_.size());
  }
  void link_as_newest(BlockId id);
  void unlink(BlockId id);

  std::vector<Block> blocks_;
  std::int32_t num_kept_;
  LowestFirst recycled_;  // free and resident
  LowestFirst vacated_;
  BlockId first_untouched_ = 0;
  BlockId oldest_ = kNoBlock;
  BlockId newest_ = kNoBlock;
  std::int32_t num_held_ = 0;
};

}  // namespace trtstack
