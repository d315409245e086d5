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
  BlockPool(std::int32_t num_blocks, std::int32_t num_kept)
      : blocks_(num_blocks), num_kept_(std::min(num_kept, num_blocks)) {}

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
  BlockId allocate() {
    LowestFirst& touched = recycled_.empty() ? vacated_ : recycled_;
    BlockId id = first_untouched_;
    if (touched.empty()) {
      ++first_untouched_;
    } else {
      id = touched.top();
      touched.pop();
    }
    blocks_[id].references = 1;
    ++num_held_;
    return id;
  }

  // A free, resident block stops being resident. There must be one.
  BlockId vacate() {
    const BlockId id = recycled_.top();
    recycled_.pop();
    vacated_.push(id);
    return id;
  }

  // Adds a reference to a block that is held or evictable.
  void acquire(BlockId id) {
    if (blocks_[id].references++ > 0) return;
    unlink(id);
    ++num_held_;
  }

  void release(BlockId id) {
    if (--blocks_[id].references > 0) return;
    --num_held_;
    if (blocks_[id].node != nullptr) {
      link_as_newest(id);
    } else {
      recycled_.push(id);
    }
  }

  bool is_held(BlockId id) const { return blocks_[id].references > 0; }

  // Where the block is cached, or null.
  RadixNode* node(BlockId id) const { return blocks_[id].node; }
  void attach(BlockId id, RadixNode* node) { blocks_[id].node = node; }  // a held block

  // a cached block; an evictable one becomes free
  void detach(BlockId id) {
    blocks_[id].node = nullptr;
    if (is_held(id)) return;
    unlink(id);
    recycled_.push(id);
  }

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

  void link_as_newest(BlockId id) {
    blocks_[id].older = newest_;
    blocks_[id].newer = kNoBlock;
    (newest_ == kNoBlock ? oldest_ : blocks_[newest_].newer) = id;
    newest_ = id;
  }

  void unlink(BlockId id) {
    const Block& block = blocks_[id];
    (block.older == kNoBlock ? oldest_ : blocks_[block.older].newer) = block.newer;
    (block.newer == kNoBlock ? newest_ : blocks_[block.newer].older) = block.older;
  }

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
