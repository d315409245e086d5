#include "kv_cache/tiers/tier.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <exception>
#include <utility>

#include "kv_cache/tiers/frame.h"
#include "support/message.h"

namespace trtstack {

Tier::Tier(std::string name, std::unique_ptr<BlockStore> store)
    : name_(std::move(name)), store_(std::move(store)), stats_{.name = name_} {}

void Tier::mark_down(std::string_view cause) {
  if (up_.exchange(false)) notify(message("is out of use until it answers again: ", cause));
}

void Tier::probe() {
  try {
    store_->touch(std::array<BlockKey, 1>{});
    if (!up_.exchange(true)) notify("is in use again");
  } catch (const std::exception& error) {
    mark_down(error.what());
  }
}

template <typename Call>
bool Tier::attempt(Call call) {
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

std::vector<bool> Tier::look_up(std::span<const BlockKey> keys) {
  const auto start = TierClock::now();
  std::vector<bool> found;
  if (attempt([&] { found = store_->touch(keys); })) measure(lookups_, 1, start);
  found.resize(keys.size());
  count(&KvTierStats::missed_blocks, std::count(found.begin(), found.end(), false));
  return found;
}

std::vector<bool> Tier::touch(std::span<const BlockKey> keys) {
  std::vector<bool> found;
  attempt([&] { found = store_->touch(keys); });
  found.resize(keys.size());
  return found;
}

std::optional<std::span<const std::byte>> Tier::read(const BlockKey& key,
                                                     std::span<std::byte> frame) {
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

void Tier::write(const BlockKey& key, std::span<const std::byte> frame) {
  if (attempt([&] { store_->put(key, frame); })) count(&KvTierStats::written_blocks);
}

KvTierStats Tier::stats() const {
  const std::lock_guard lock(mutex_);
  KvTierStats result = stats_;
  result.used_bytes = static_cast<std::int64_t>(store_->used_bytes());
  result.max_bytes = static_cast<std::int64_t>(store_->max_bytes());
  return result;
}

void Tier::count(std::int64_t KvTierStats::* counter, std::int64_t amount) {
  const std::lock_guard lock(mutex_);
  stats_.*counter += amount;
}

void Tier::measure(RecentRate& recent, std::size_t units, TierClock::time_point start) {
  const std::lock_guard lock(mutex_);
  recent.add(static_cast<double>(units), TierClock::now() - start);
}

double Tier::estimate(const RecentRate& recent) const {
  const std::lock_guard lock(mutex_);
  return recent.seconds_per_unit();
}

void Tier::notify(std::string_view text) const {
  std::fputs(message("trtstack: the KV cache's ", name_, " tier ", text, '\n').c_str(), stderr);
}

}  // namespace trtstack
