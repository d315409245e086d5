// How the tiers follow what happens in the pools.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kv_cache/radix_tree.h"

namespace trtstack {

enum class BlockOrigin : std::uint8_t { kComputed, kRestored };

class BlockObserver {
 public:
  virtual ~BlockObserver() = default;

  // A node for a whole block, told of after its parent. Each block that it has keeps its bytes
  // until on_allocated names it.
  virtual void on_published(RadixNode& node, BlockOrigin origin) = 0;
  // The block is about to get a new owner, or to lose its memory.
  virtual void on_allocated(std::size_t group, BlockId id) = 0;
};

}  // namespace trtstack
