#include "kv_cache/tiers/outgoing_block.h"

#include <exception>

#include "kv_cache/tiers/frame.h"

namespace trtstack {

OutgoingBlock::OutgoingBlock(BlockAccess& access, Staging& staging, const Digest& link,
                             std::int32_t group, BlockId id)
    : access_(access), staging_(staging), link_(link), group_(group), id_(id) {}

// A copy saves the other tiers a read. Half of the room is left for blocks that must leave.
std::shared_ptr<const OutgoingBlock::Frames> OutgoingBlock::frames() {
  const std::lock_guard lock(mutex_);
  if (copy_ != nullptr || !in_pool_) return copy_;
  auto read = read_frames();
  if (reserve_staging(staging_.max_bytes / 2)) copy_ = read;
  return read;
}

void OutgoingBlock::leave_pool() noexcept {
  const std::lock_guard lock(mutex_);
  in_pool_ = false;
  try {
    if (copy_ == nullptr && reserve_staging(staging_.max_bytes)) copy_ = read_frames();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): each tier counts the loss
  }
}

bool OutgoingBlock::reserve_staging(std::size_t limit) {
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

std::shared_ptr<const OutgoingBlock::Frames> OutgoingBlock::read_frames() const {
  auto result = std::make_shared<Frames>();
  for (std::int32_t rank = 0; rank < num_ranks(); ++rank) {
    auto& frame = result->emplace_back(frame_bytes(access_.shard_bytes(rank, group_)));
    access_.read({rank, group_, id_}, payload_of(frame));
    seal_frame(frame, key(rank));
  }
  return result;
}

}  // namespace trtstack
