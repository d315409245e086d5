// The thread that writes to one tier, so that a slow tier holds up no other. It also watches for
// the tier to come back when it is down.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "kv_cache/tiers/outgoing_block.h"
#include "kv_cache/tiers/tier.h"

namespace trtstack {

enum class WriteMode : std::uint8_t {
  kReplace,    // what is there may be damaged, since the block had to be computed
  kIfMissing,  // and otherwise count it as used
};

class TierWriter {
 public:
  // It calls `on_progress` after each few blocks.
  TierWriter(Tier& tier, std::size_t max_queued, std::function<void()> on_progress);

  // Drops the block if the queue is full or the tier is down.
  void offer(std::shared_ptr<OutgoingBlock> block, WriteMode mode);

  // Blocks are dealt with in order. A position counts those that were queued before it.
  std::uint64_t position() const;
  bool has_passed(std::uint64_t position) const;
  void drain(TierClock::time_point deadline);

 private:
  struct Entry {
    std::shared_ptr<OutgoingBlock> block;
    WriteMode mode;
  };

  void run(const std::stop_token& stop);
  std::vector<Entry> take_batch(const std::stop_token& stop);
  void write_batch(std::vector<Entry> batch, const std::stop_token& stop);

  Tier& tier_;
  const std::size_t max_queued_;
  const std::function<void()> on_progress_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Entry> queue_;
  std::uint64_t num_queued_ = 0;  // in all
  std::uint64_t num_done_ = 0;
  std::jthread thread_;  // last, so that it is joined first
};

}  // namespace trtstack
