#include "runtime/pool_access.h"

#include <algorithm>
#include <stdexcept>

#include "runtime/message.h"

namespace trtstack {
namespace {

// FNV-1a of evenly spread stretches. Nothing checks config.json's hash against the file, which
// would take seconds; this tells apart a file that was replaced by another of the same size.
std::uint64_t sampled_hash(std::span<const std::byte> file) {
  constexpr std::size_t kStretches = 256;
  constexpr std::size_t kStretchBytes = 256;
  std::uint64_t hash = 0xCBF29CE484222325;
  for (std::size_t i = 0; i < kStretches; ++i) {
    const auto rest = file.subspan(file.size() * i / kStretches);
    for (const std::byte byte : rest.first(std::min(rest.size(), kStretchBytes))) {
      hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001B3;
    }
  }
  return hash;
}

}  // namespace

// Another release, or another compiler, may round differently.
std::string PoolAccess::identity() const {
  std::string text = message("trtstack " TRTSTACK_VERSION ", compiler " __VERSION__ ", target ",
                             engine_.plans.front().target, ", blocks of ", info_.tokens_per_block);
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    const RankFile& file = engine_.files[rank];
    text += message("\nrank ", rank, ": ", file.sha256, " ", sampled_hash(file.mapping.bytes()),
                    " on ", ranks_[rank]->device().kv_identity());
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
