// A published block on its way to the tiers. It takes no reference in the pool, so a slow tier
// never keeps a block from a request: the pool takes it back whenever it likes, with leave_pool().
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "kv_cache/tiers/block_key.h"
#include "runtime/runner.h"

namespace trtstack {

// The host memory that outgoing blocks keep copies in.
struct Staging {
  std::size_t max_bytes = 0;
  std::atomic<std::size_t> used_bytes = 0;

  // Orders the caller after every read of the pool by a block that has since expired, which a
  // failed weak_ptr::lock() does not. A block updates used_bytes after each such read.
  void follow_expired_blocks() { used_bytes.fetch_add(0); }
};

class OutgoingBlock {
 public:
  using Frames = std::vector<std::vector<std::byte>>;  // [rank]

  OutgoingBlock(BlockAccess& access, Staging& staging, const Digest& link, std::int32_t group,
                BlockId id);
  OutgoingBlock(const OutgoingBlock&) = delete;
  OutgoingBlock& operator=(const OutgoingBlock&) = delete;
  ~OutgoingBlock() { staging_.used_bytes -= staged_bytes_; }

  std::int32_t num_ranks() const { return access_.num_ranks(); }
  BlockKey key(std::int32_t rank) const { return shard_key(link_, group_, rank); }

  // Null if it left the pool with no copy kept. Throws if the device cannot be read.
  std::shared_ptr<const Frames> frames();
  // The block is about to be overwritten. Keeps a copy if there is room, and waits for at most one.
  void leave_pool() noexcept;

 private:
  bool reserve_staging(std::size_t limit);
  std::shared_ptr<const Frames> read_frames() const;

  BlockAccess& access_;
  Staging& staging_;
  const Digest link_;
  const std::int32_t group_;
  const BlockId id_;

  std::mutex mutex_;
  bool in_pool_ = true;
  std::shared_ptr<const Frames> copy_;
  std::size_t staged_bytes_ = 0;
};

}  // namespace trtstack
