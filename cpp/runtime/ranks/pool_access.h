#pragma once

#include <memory>
#include <span>

#include "runtime/engine/engine.h"
#include "runtime/ranks/rank.h"
#include "runtime/runner.h"

namespace trtstack {

// The BlockAccess of the plan runner. It throws std::out_of_range for a shard that is not in the
// pools, and for a buffer of the wrong size. What it is given outlives it.
class PoolAccess final : public BlockAccess {
 public:
  PoolAccess(const Engine& engine, std::span<const std::unique_ptr<Rank>> ranks,
             const RunnerInfo& info)
      : engine_(engine), ranks_(ranks), info_(info) {}

  std::string identity() const override;
  std::int32_t num_ranks() const override { return static_cast<std::int32_t>(ranks_.size()); }
  std::size_t shard_bytes(std::int32_t rank, std::int32_t group) const override;
  void read(const BlockShard& shard, std::span<std::byte> destination) override;
  void write(const BlockShard& shard, std::span<const std::byte> source) override;

 private:
  Device& device_of(const BlockShard& shard, std::size_t bytes) const;

  const Engine& engine_;
  std::span<const std::unique_ptr<Rank>> ranks_;
  const RunnerInfo& info_;
};

}  // namespace trtstack
