// Tiers that are open, and not yet connected to a cache.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kv_cache/tiers/kv_tiers.h"
#include "kv_cache/tiers/tier.h"

namespace trtstack {

struct TierStack {
  std::vector<std::unique_ptr<Tier>> tiers;  // nearest first
  bool last_is_shared = false;
  // A block that stays in the pool is offered again when it is reused after this long, since a
  // tier that has forgotten it cannot use the blocks that follow it.
  std::chrono::milliseconds refresh_interval = std::chrono::minutes(1);
  std::size_t staging_bytes = std::size_t{256} << 20U;
};

std::unique_ptr<KvTiers> connect_tiers(TierStack stack, KvCache& cache, BlockAccess& access,
                                       std::function<void()> wake);

}  // namespace trtstack
