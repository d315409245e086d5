// The thread that writes to one tier, so that a slow tier holds up no other. It also watches for
// the tier to come back when it is down.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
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
  TierWriter(Tier& tier, std::size_t max_queued, std::function<void()> on_progress)
      : tier_(tier),
        max_queued_(max_queued),
        on_progress_(std::move(on_progress)),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}

  // Drops the block if the queue is full or the tier is down.
  void offer(std::shared_ptr<OutgoingBlock> block, WriteMode mode) {
    const std::lock_guard lock(mutex_);
    if (!tier_.is_up() || queue_.size() >= max_queued_) {
      tier_.count_dropped_write();
      return;
    }
    queue_.push_back({std::move(block), mode});
    ++num_queued_;
    changed_.notify_all();
  }

  // Blocks are dealt with in order. A position counts those that were queued before it.
  std::uint64_t position() const {
    const std::lock_guard lock(mutex_);
    return num_queued_;
  }

  bool has_passed(std::uint64_t position) const {
    const std::lock_guard lock(mutex_);
    return num_done_ >= position || !tier_.is_up();
  }

  void drain(TierClock::time_point deadline) {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, deadline,
                        [this] { return num_done_ == num_queued_ || !tier_.is_up(); });
  }

 private:
  static constexpr std::chrono::milliseconds kProbeInterval{500};
  static constexpr std::size_t kMaxBatch = 32;

  struct Entry {
    std::shared_ptr<OutgoingBlock> block;
    WriteMode mode;
  };

  void run(const std::stop_token& stop) {
    tier_.probe();
    while (!stop.stop_requested()) {
      std::vector<Entry> batch = take_batch(stop);
      const std::size_t size = batch.size();
      if (size == 0) {
        if (!tier_.is_up() && !stop.stop_requested()) tier_.probe();
        continue;
      }
      write_batch(std::move(batch), stop);
      {
        const std::lock_guard lock(mutex_);
        num_done_ += size;
      }
      changed_.notify_all();
      on_progress_();
    }
  }

  std::vector<Entry> take_batch(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, stop, kProbeInterval, [this] { return !queue_.empty(); });
    std::vector<Entry> batch;
    for (; !queue_.empty() && batch.size() < kMaxBatch; queue_.pop_front()) {
      batch.push_back(std::move(queue_.front()));
    }
    return batch;
  }

  void write_batch(std::vector<Entry> batch, const std::stop_token& stop) {
    std::vector<BlockKey> optional_keys;
    for (const auto& [block, mode] : batch) {
      if (mode == WriteMode::kReplace) continue;
      for (std::int32_t rank = 0; rank < block->num_ranks(); ++rank) {
        optional_keys.push_back(block->key(rank));
      }
    }
    const auto present = optional_keys.empty() ? std::vector<bool>() : tier_.touch(optional_keys);

    auto is_present = present.begin();
    for (Entry& entry : batch) {
      if (stop.stop_requested()) return;
      const auto block = std::move(entry.block);  // the pool need not save one that nobody holds
      std::shared_ptr<const OutgoingBlock::Frames> frames;
      for (std::int32_t rank = 0; rank < block->num_ranks(); ++rank) {
        if (entry.mode == WriteMode::kIfMissing && *is_present++) continue;
        try {
          if (frames == nullptr && tier_.is_up()) frames = block->frames();
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a step will report it
        }
        if (frames != nullptr) {
          tier_.write(block->key(rank), (*frames)[rank]);
        } else {
          tier_.count_dropped_write();
        }
      }
    }
  }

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
