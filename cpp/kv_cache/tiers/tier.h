// A BlockStore that never throws: it checks frames, counts, measures, and stops asking a store that
// does not answer. Any thread may call it.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kv_cache/tiers/fetch_plan.h"
#include "kv_cache/tiers/stores/block_store.h"
#include "trtstack/stats.h"

namespace trtstack {

class Tier {
 public:
  Tier(std::string name, std::unique_ptr<BlockStore> store);

  // While it is down, every call but probe() fails at once.
  bool is_up() const { return up_; }
  void mark_down(std::string_view cause);
  void probe();

  // Which of the keys it has, for a fetch or for a write. Only the first counts misses.
  std::vector<bool> look_up(std::span<const BlockKey> keys);
  std::vector<bool> touch(std::span<const BlockKey> keys);
  // The payload, within `frame`, which has the size that the frame should have.
  std::optional<std::span<const std::byte>> read(const BlockKey& key, std::span<std::byte> frame);
  void write(const BlockKey& key, std::span<const std::byte> frame);
  void count_dropped_write() { count(&KvTierStats::errors); }

  // 0 unless measured lately.
  double seconds_per_lookup() const { return estimate(lookups_); }
  double seconds_per_byte() const { return estimate(reads_); }

  KvTierStats stats() const;

 private:
  template <typename Call>
  bool attempt(Call call);
  void count(std::int64_t KvTierStats::* counter, std::int64_t amount = 1);
  void measure(RecentRate& recent, std::size_t units, TierClock::time_point start);
  double estimate(const RecentRate& recent) const;
  void notify(std::string_view text) const;

  const std::string name_;
  const std::unique_ptr<BlockStore> store_;
  std::atomic<bool> up_ = true;
  std::atomic<bool> has_reported_error_ = false;

  mutable std::mutex mutex_;
  KvTierStats stats_;
  RecentRate lookups_;
  RecentRate reads_;
};

}  // namespace trtstack
