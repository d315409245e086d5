#include "runtime/ranks/pool_access.h"

#include <stdexcept>

#include "support/code_hashes.h"
#include "support/message.h"

namespace trtstack {

// open_runner() has verified the hashes, and no step is collected from a file that has lost its
// own.
std::string PoolAccess::identity() const {
  std::string text = message("code ", host_code_hash(), ", target ", engine_.plans.front().target,
                             ", blocks of ", info_.tokens_per_block);
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    text += message("\nrank ", rank, ": ", engine_.files[rank].sha256, " on ",
                    ranks_[rank]->device().kv_identity());
  }
  return text;
}

std::size_t PoolAccess::shard_bytes(std::int32_t rank, std::int32_t group) const {
  if (rank < 0 || rank >= num_ranks() || group < 0 || group >= std::ssize(info_.kv_pools)) {
    throw std::out_of_range(message("there is no KV group ", group, " on rank ", rank));
  }
  return ranks_[rank]->block_bytes(group);
}

Device& PoolAccess::device_of(const BlockShard& shard, std::size_t bytes) const {
  if (const std::size_t wanted = shard_bytes(shard.rank, shard.group); bytes != wanted) {
    throw std::out_of_range(message("a block's shard has ", wanted, " bytes, not ", bytes));
  }
  if (shard.block < 0 || shard.block >= info_.kv_pools[shard.group].num_blocks) {
    throw std::out_of_range(message("KV group ", shard.group, " has no block ", shard.block));
  }
  return ranks_[shard.rank]->device();
}

void PoolAccess::read(const BlockShard& shard, std::span<std::byte> destination) {
  device_of(shard, destination.size()).read_block(shard.group, shard.block, destination);
}

void PoolAccess::write(const BlockShard& shard, std::span<const std::byte> source) {
  device_of(shard, source.size()).write_block(shard.group, shard.block, source);
}

}  // namespace trtstack
