#include "kv_cache/tiers/stores/block_store.h"

#include <utility>

namespace trtstack {
namespace {

StoreOpener& store_opener() {
  static StoreOpener opener;
  return opener;
}

}  // namespace

std::unique_ptr<BlockStore> open_shared_store(const std::string& url, StoreTtl ttl) {
  if (!store_opener()) {
    throw std::invalid_argument(
        "store_url needs trtstack's Python package, which has the clients of Redis and Mooncake: "
        "open the engine from Python, or share KV on one machine through disk_cache_path");
  }
  return store_opener()(url, ttl);
}

void set_store_opener(StoreOpener open) { store_opener() = std::move(open); }

}  // namespace trtstack
