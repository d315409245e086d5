// A published block on its way to the tiers. It takes no reference in the pool, so a slow tier
// never keeps a block from a request: the pool takes it back whenever it likes, with leave_pool().
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

#include "kv_cache/tiers/block_key.h"
#include "kv_cache/tiers/frame.h"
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
                BlockId id)
      : access_(access), staging_(staging), link_(link), group_(group), id_(id) {}

  OutgoingBlock(const OutgoingBlock&) = delete;
  OutgoingBlock& operator=(const OutgoingBlock&) = delete;
  ~OutgoingBlock() { staging_.used_bytes -= staged_bytes_; }

  std::int32_t num_ranks() const { return access_.num_ranks(); }
  BlockKey key(std::int32_t rank) const { return shard_key(link_, group_, rank); }

  // Null if it left the pool with no copy kept. Throws if the device cannot be read.
  // A copy saves the other tiers a read. Half of the room is left for blocks that must leave.
  std::shared_ptr<const Frames> frames() {
    const std::lock_guard lock(mutex_);
    if (copy_ != nullptr || !in_pool_) return copy_;
    auto read = read_frames();
    if (reserve_staging(staging_.max_bytes / 2)) copy_ = read;
    return read;
  }

  // The block is about to be overwritten. Keeps a copy if there is room, and waits for at most one.
  void leave_pool() noexcept {
    const std::lock_guard lock(mutex_);
    in_pool_ = false;
    try {
      if (copy_ == nullptr && reserve_staging(staging_.max_bytes)) copy_ = read_frames();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): each tier counts the loss
    }
  }

 private:
  bool reserve_staging(std::size_t limit) {
    std::size_t bytes = 0;
    for (std::int32_t rank = 0; rank < num_ranks(); ++rank) {
      bytes += frame_bytes(access_.shard_bytes(rank, group_));
    }
    if (staging_.used_bytes.fetch_add(bytes) + bytes > limit) {
      staging_.used_bytes -= bytes;
      return false;
    }
    staged_bytes_ += bytes;
    return true;
  }

  std::shared_ptr<const Frames> read_frames() const {
    auto result = std::make_shared<Frames>();
    for (std::int32_t rank = 0; rank < num_ranks(); ++rank) {
      auto& frame = result->emplace_back(frame_bytes(access_.shard_bytes(rank, group_)));
      access_.read({rank, group_, id_}, payload_of(frame));
      seal_frame(frame, key(rank));
    }
    return result;
  }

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
