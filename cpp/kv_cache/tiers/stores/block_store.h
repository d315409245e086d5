// Where a tier keeps its frames: host memory, a folder, or a shared store.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "kv_cache/tiers/block_key.h"

namespace trtstack {

// The longest that a store should spend on one call.
inline constexpr std::chrono::seconds kStoreTimeout{2};

// Takes the tier out of use until it answers again. Any other exception fails only its own call.
class StoreUnavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Several threads call it at once, and never the executor's, but for its two sizes. It may
// forget any value at any time, and what it returns is not trusted.
class BlockStore {
 public:
  virtual ~BlockStore() = default;

  // Which of the keys it has. Those count as just used.
  virtual std::vector<bool> touch(std::span<const BlockKey> keys) = 0;
  // The size of the value, if there is one. It is copied only if it is the size of `buffer`.
  virtual std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) = 0;
  // Replaces any value that is there.
  virtual void put(const BlockKey& key, std::span<const std::byte> value) = 0;
  virtual void erase(const BlockKey& key) = 0;

  // 0 where it is not known. They must not wait.
  virtual std::size_t used_bytes() const { return 0; }
  virtual std::size_t max_bytes() const { return 0; }
};

// A file is counted in whole pages of this size.
inline constexpr std::size_t kDiskPageBytes = 4096;

// A folder keeps its limit. A size sets that of a new one, or raises it.
struct DiskSize {
  std::optional<std::size_t> bytes;
  bool may_shrink = false;
};

// These two forget the least recently used values.
std::unique_ptr<BlockStore> open_host_store(std::size_t max_bytes);
std::unique_ptr<BlockStore> open_disk_store(const std::filesystem::path& folder, DiskSize size);

inline constexpr std::chrono::seconds kDefaultStoreTtl{3600};

// Its name in a shared store, which may hold other things too.
inline std::string store_name(const BlockKey& key) { return "trtstack:kv:" + to_hex(key); }

using StoreTtl = std::optional<std::chrono::seconds>;
using StoreOpener = std::function<std::unique_ptr<BlockStore>(const std::string& url, StoreTtl)>;

// The clients of shared stores are Python's, whose module sets this before any executor is made.
inline StoreOpener store_opener;

inline std::unique_ptr<BlockStore> open_shared_store(const std::string& url, StoreTtl ttl) {
  if (!store_opener) {
    throw std::invalid_argument(
        "store_url needs trtstack's Python package, which has the clients of Redis and Mooncake: "
        "open the engine from Python, or share KV on one machine through disk_cache_path");
  }
  return store_opener(url, ttl);
}

}  // namespace trtstack
