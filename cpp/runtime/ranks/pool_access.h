#pragma once

#include <memory>
#include <span>
#include <stdexcept>

#include "runtime/engine/engine.h"
#include "runtime/ranks/rank.h"
#include "runtime/runner.h"
#include "support/code_hashes.h"
#include "support/message.h"

namespace trtstack {

// The BlockAccess of the plan runner. It throws std::out_of_range for a shard that is not in the
// pools, and for a buffer of the wrong size. What it is given outlives it.
class PoolAccess final : public BlockAccess {
 public:
  PoolAccess(const Engine& engine, std::span<const std::unique_ptr<Rank>> ranks,
             const RunnerInfo& info)
      : engine_(engine), ranks_(ranks), info_(info) {}

  // open_runner() has verified the hashes, and no step is collected from a file that has lost its
  // own.
  std::string identity() const override {
    std::string text = message("code ", host_code_hash(), ", target ", engine_.plans.front().target,
                               ", blocks of ", info_.tokens_per_block);
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      text += message("\nrank ", rank, ": ", engine_.files[rank].sha256, " on ",
                      ranks_[rank]->device().kv_identity());
    }
    return info_.tower ? message(text, "\ntower on ", info_.tower->identity) : text;
  }

  std::int32_t num_ranks() const override { return static_cast<std::int32_t>(ranks_.size()); }

  std::size_t shard_bytes(std::int32_t rank, std::int32_t group) const override {
    if (rank < 0 || rank >= num_ranks() || group < 0 || num_blocks(group) == 0) {
      throw std::out_of_range(message("there is no KV group ", group, " on rank ", rank));
    }
    return ranks_[rank]->block_bytes(group);
  }

  void read(const BlockShard& shard, std::span<std::byte> destination) override {
    device_of(shard, destination.size()).read_block(shard.group, shard.block, destination);
  }

  void write(const BlockShard& shard, std::span<const std::byte> source) override {
    device_of(shard, source.size()).write_block(shard.group, shard.block, source);
  }

 private:
  std::int32_t num_blocks(std::size_t group) const {
    if (group < info_.kv_pools.size()) return info_.kv_pools[group].num_blocks;
    return group == info_.kv_pools.size() ? info_.state_pool.size() : 0;
  }

  Device& device_of(const BlockShard& shard, std::size_t bytes) const {
    if (const std::size_t wanted = shard_bytes(shard.rank, shard.group); bytes != wanted) {
      throw std::out_of_range(message("a block's shard has ", wanted, " bytes, not ", bytes));
    }
    if (shard.block < 0 || shard.block >= num_blocks(shard.group)) {
      throw std::out_of_range(message("KV group ", shard.group, " has no block ", shard.block));
    }
    return ranks_[shard.rank]->device();
  }

  const Engine& engine_;
  std::span<const std::unique_ptr<Rank>> ranks_;
  const RunnerInfo& info_;
};

}  // namespace trtstack
