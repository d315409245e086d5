// The two parts of a fetch that other threads do. The executor's thread may abandon either at any
// moment; a thread that is stuck in a tier keeps the job alive, and then finds nothing left to do.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <shared_mutex>
#include <vector>

#include "kv_cache/tiers/tier.h"
#include "runtime/runner.h"

namespace trtstack {

// One rank's part of a block that a fetch could use.
struct WantedShard {
  BlockKey key;
  std::size_t tier = 0;  // the first that has it, or else the number of tiers
  BlockShard place;      // the block is set only for a load
};

// Finds which tiers have the blocks of `tokens`, which follow the link `start`.
struct Lookup {
  std::vector<Tier*> tiers;
  Digest start;
  Tokens tokens;
  std::int32_t tokens_per_block = 0;
  std::int32_t num_groups = 0;
  std::int32_t num_ranks = 0;

  std::atomic<bool> abandoned = false;
  std::atomic<Tier*> asking = nullptr;
  std::atomic<bool> done = false;
  std::vector<WantedShard> shards;  // [block, KV group, rank]; to be read only when done

  void run() noexcept;
};

// Copies shards from the tiers into the pools, in order, and stops at one that no tier can give.
class Load {
 public:
  Load(std::vector<Tier*> tiers, BlockAccess& access, std::vector<WantedShard> shards,
       int num_workers);

  // Each worker calls it once.
  void work() noexcept;
  bool is_done() const { return num_working_ == 0; }

  // Nothing is written to the pools after this, which waits only for copies from host memory.
  // Returns how many shards, from the first on, are there.
  std::size_t stop();

 private:
  bool load(std::size_t index, std::vector<std::byte>& frame);

  const std::vector<Tier*> tiers_;
  BlockAccess& access_;
  const std::vector<WantedShard> shards_;

  std::atomic<std::size_t> next_ = 0;
  std::atomic<int> num_working_;
  std::atomic<bool> stopped_ = false;
  std::shared_mutex pools_;            // shared while writing to them, and to arrived_
  std::vector<std::uint8_t> arrived_;  // [shard]
};

}  // namespace trtstack
