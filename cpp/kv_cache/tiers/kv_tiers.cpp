#include "kv_cache/tiers/kv_tiers.h"

#include <stdexcept>

namespace trtstack {

std::unique_ptr<KvTiers> open_kv_tiers(const KvCacheConfig& config, KvCache&, Runner&,
                                       std::function<void()>) {
  if (config.host_cache_size || config.disk_cache_path || config.store_url) {
    throw std::invalid_argument("this build has no KV tiers");
  }
  return nullptr;
}

}  // namespace trtstack
