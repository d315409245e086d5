#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "kv_cache/tiers/stores/block_store.h"

namespace trtstack {
namespace {

class HostStore final : public BlockStore {
 public:
  explicit HostStore(std::size_t max_bytes) : max_bytes_(max_bytes) {}

  // Last key first, so that the end of a prefix is forgotten before its start.
  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    std::vector<bool> found(keys.size());
    const std::lock_guard lock(mutex_);
    for (std::size_t i = keys.size(); i-- > 0;) {
      const auto entry = index_.find(keys[i]);
      found[i] = entry != index_.end();
      if (found[i]) by_age_.splice(by_age_.end(), by_age_, entry->second);
    }
    return found;
  }

  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    Value value;
    {
      const std::lock_guard lock(mutex_);
      const auto entry = index_.find(key);
      if (entry == index_.end()) return std::nullopt;
      value = entry->second->value;
    }
    if (value->size() == buffer.size()) std::ranges::copy(*value, buffer.begin());
    return value->size();
  }

  void put(const BlockKey& key, std::span<const std::byte> value) override {
    if (value.size() > max_bytes_) throw std::length_error("a block is larger than the cache");
    auto copy = std::make_shared<const std::vector<std::byte>>(value.begin(), value.end());
    const std::lock_guard lock(mutex_);
    forget(key);
    while (used_bytes_ + value.size() > max_bytes_) forget(by_age_.front().key);
    index_[key] = by_age_.insert(by_age_.end(), {key, std::move(copy)});
    used_bytes_ += value.size();
  }

  void erase(const BlockKey& key) override {
    const std::lock_guard lock(mutex_);
    forget(key);
  }

  std::size_t used_bytes() const override { return used_bytes_; }
  std::size_t max_bytes() const override { return max_bytes_; }

 private:
  using Value = std::shared_ptr<const std::vector<std::byte>>;  // so that get() copies unlocked

  struct Entry {
    BlockKey key;
    Value value;
  };

  void forget(const BlockKey& key) {
    const auto entry = index_.find(key);
    if (entry == index_.end()) return;
    used_bytes_ -= entry->second->value->size();
    by_age_.erase(entry->second);
    index_.erase(entry);
  }

  const std::size_t max_bytes_;
  std::mutex mutex_;
  std::list<Entry> by_age_;  // oldest first
  std::map<BlockKey, std::list<Entry>::iterator> index_;
  std::atomic<std::size_t> used_bytes_ = 0;
};

}  // namespace

std::unique_ptr<BlockStore> open_host_store(std::size_t max_bytes) {
  return std::make_unique<HostStore>(max_bytes);
}

}  // namespace trtstack
