#include "kv_cache/block_pool.h"

namespace trtstack {

BlockPool::BlockPool(std::int32_t num_blocks, std::int32_t num_kept)
    : blocks_(num_blocks), num_kept_(std::min(num_kept, num_blocks)) {}

BlockId BlockPool::allocate() {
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

BlockId BlockPool::vacate() {
  const BlockId id = recycled_.top();
  recycled_.pop();
  vacated_.push(id);
  return id;
}

void BlockPool::acquire(BlockId id) {
  if (blocks_[id].references++ > 0) return;
  unlink(id);
  ++num_held_;
}

void BlockPool::release(BlockId id) {
  if (--blocks_[id].references > 0) return;
  --num_held_;
  if (blocks_[id].node != nullptr) {
    link_as_newest(id);
  } else {
    recycled_.push(id);
  }
}

void BlockPool::detach(BlockId id) {
  blocks_[id].node = nullptr;
  if (is_held(id)) return;
  unlink(id);
  recycled_.push(id);
}

void BlockPool::link_as_newest(BlockId id) {
  blocks_[id].older = newest_;
  blocks_[id].newer = kNoBlock;
  (newest_ == kNoBlock ? oldest_ : blocks_[newest_].newer) = id;
  newest_ = id;
}

void BlockPool::unlink(BlockId id) {
  const Block& block = blocks_[id];
  (block.older == kNoBlock ? oldest_ : blocks_[block.older].newer) = block.newer;
  (block.newer == kNoBlock ? newest_ : blocks_[block.newer].older) = block.older;
}

}  // namespace trtstack
