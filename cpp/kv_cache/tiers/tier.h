// A BlockStore that never throws: it checks frames, counts, measures, and stops asking a store that
// does not answer. Any thread may call it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kv_cache/tiers/fetch_plan.h"
#include "kv_cache/tiers/frame.h"
#include "kv_cache/tiers/stores/block_store.h"
#include "support/message.h"
#include "trtstack/stats.h"

namespace trtstack {

class Tier {
 public:
  Tier(std::string name, std::unique_ptr<BlockStore> store)
      : name_(std::move(name)), store_(std::move(store)), stats_{.name = name_} {}

  // While it is down, every call but probe() fails at once.
  bool is_up() const { return up_; }

  void mark_down(std::string_view cause) {
    if (up_.exchange(false)) notify(message("is out of use until it answers again: ", cause));
  }

  void probe() {
    try {
      store_->touch(std::array<BlockKey, 1>{});
      if (!up_.exchange(true)) notify("is in use again");
    } catch (const std::exception& error) {
      mark_down(error.what());
    }
  }

  // Which of the keys it has, for a fetch or for a write. Only the first counts misses.
  std::vector<bool> look_up(std::span<const BlockKey> keys) {
    const auto start = TierClock::now();
    std::vector<bool> found;
    if (attempt([&] { found = store_->touch(keys); })) measure(lookups_, 1, start);
    found.resize(keys.size());
    count(&KvTierStats::missed_blocks, std::count(found.begin(), found.end(), false));
    return found;
  }

  std::vector<bool> touch(std::span<const BlockKey> keys) {
    std::vector<bool> found;
    attempt([&] { found = store_->touch(keys); });
    found.resize(keys.size());
    return found;
  }

  // The payload, within `frame`, which has the size that the frame should have.
  std::optional<std::span<const std::byte>> read(const BlockKey& key, std::span<std::byte> frame) {
    const auto start = TierClock::now();
    std::optional<std::size_t> size;
    if (!attempt([&] { size = store_->get(key, frame); })) return std::nullopt;
    if (!size) {
      count(&KvTierStats::missed_blocks);
      return std::nullopt;
    }
    const auto payload = size == frame.size() ? parse_frame(frame, key) : std::nullopt;
    if (payload) {
      measure(reads_, frame.size(), start);
      count(&KvTierStats::hit_blocks);
    } else {
      count(&KvTierStats::damaged_blocks);
      attempt([&] { store_->erase(key); });
    }
    return payload;
  }

  void write(const BlockKey& key, std::span<const std::byte> frame) {
    if (attempt([&] { store_->put(key, frame); })) count(&KvTierStats::written_blocks);
  }

  void count_dropped_write() { count(&KvTierStats::errors); }

  // 0 unless measured lately.
  double seconds_per_lookup() const { return estimate(lookups_); }
  double seconds_per_byte() const { return estimate(reads_); }

  KvTierStats stats() const {
    const std::lock_guard lock(mutex_);
    KvTierStats result = stats_;
    result.used_bytes = static_cast<std::int64_t>(store_->used_bytes());
    result.max_bytes = static_cast<std::int64_t>(store_->max_bytes());
    return result;
  }

 private:
  template <typename Call>
  bool attempt(Call call) {
    try {
      if (up_) {
        call();
        return true;
      }
    } catch (const StoreUnavailable& error) {
      mark_down(error.what());
    } catch (const std::exception& error) {
      if (!has_reported_error_.exchange(true)) {
        notify(message("failed, and further failures are only counted: ", error.what()));
      }
    }
    count(&KvTierStats::errors);
    return false;
  }

  void count(std::int64_t KvTierStats::* counter, std::int64_t amount = 1) {
    const std::lock_guard lock(mutex_);
    stats_.*counter += amount;
  }

  void measure(RecentRate& recent, std::size_t units, TierClock::time_point start) {
    const std::lock_guard lock(mutex_);
    recent.add(static_cast<double>(units), TierClock::now() - start);
  }

  double estimate(const RecentRate& recent) const {
    const std::lock_guard lock(mutex_);
    return recent.seconds_per_unit();
  }

  void notify(std::string_view text) const {
    std::fputs(message("trtstack: the KV cache's ", name_, " tier ", text, '\n').c_str(), stderr);
  }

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
