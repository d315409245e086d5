// From KvCacheConfig to tiers.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <utility>

#include "kv_cache/tiers/frame.h"
#include "kv_cache/tiers/tier_stack.h"
#include "support/arithmetic.h"
#include "support/message.h"
#include "support/system_limits.h"

namespace trtstack {
namespace {

void check_tier_options(const KvCacheConfig& config) {
  if (config.disk_cache_size && !config.disk_cache_path) {
    throw std::invalid_argument("disk_cache_size needs disk_cache_path");
  }
  if (config.shrink_disk_cache && !config.disk_cache_size) {
    throw std::invalid_argument("shrink_disk_cache needs disk_cache_size");
  }
  if (!config.store_ttl) return;
  if (!config.store_url) throw std::invalid_argument("store_ttl needs store_url");
  constexpr std::int32_t kMaxTtl = std::numeric_limits<std::int32_t>::max();
  if (const auto ttl = config.store_ttl->count(); ttl < 1 || ttl > kMaxTtl) {
    throw std::invalid_argument(message("store_ttl must be from 1 to ", kMaxTtl, " s, not ", ttl));
  }
}

void check_tier_size(const char* name, std::size_t bytes, const KvCache& cache,
                     const BlockAccess& access) {
  std::size_t needed = 0;
  for (std::int32_t group = 0; std::cmp_less(group, cache.num_groups()); ++group) {
    for (std::int32_t rank = 0; rank < access.num_ranks(); ++rank) {
      needed += round_up(frame_bytes(access.shard_bytes(rank, group)), kDiskPageBytes);
    }
  }
  if (bytes < needed) {
    throw std::invalid_argument(message(
        name, " is ", bytes, " bytes, but one block of ", cache.tokens_per_block(), " tokens",
        cache.has_states() ? " with a snapshot of its state" : "", " needs ", needed));
  }
}

// The tier takes memory only as it fills, and the system would then kill the process.
void check_host_memory(std::size_t bytes) {
  if (const std::size_t available = available_memory(); bytes > available) {
    throw std::invalid_argument(message("host_cache_size is ", mebibytes(bytes), ", but only ",
                                        mebibytes(available),
                                        " of memory are available to this process"));
  }
}

}  // namespace

std::unique_ptr<KvTiers> open_kv_tiers(const KvCacheConfig& config, KvCache& cache, Runner& runner,
                                       std::function<void()> wake) {
  check_tier_options(config);
  const std::size_t host_bytes = config.host_cache_size.value_or(0);
  if (host_bytes == 0 && !config.disk_cache_path && !config.store_url) return nullptr;
  if (!config.enable_block_reuse) {
    throw std::invalid_argument(
        "host_cache_size, disk_cache_path and store_url need enable_block_reuse");
  }
  if (cache.has_states() && !cache.has_snapshots()) {
    throw std::invalid_argument(
        "host_cache_size, disk_cache_path and store_url need a state_cache_size above 0");
  }
  BlockAccess* access = runner.block_access();
  if (access == nullptr) {
    throw std::invalid_argument(
        "this engine's target does not support host_cache_size, disk_cache_path or store_url");
  }

  TierStack stack;
  if (host_bytes > 0) {
    check_tier_size("host_cache_size", host_bytes, cache, *access);
    check_host_memory(host_bytes);
    stack.tiers.push_back(std::make_unique<Tier>("host", open_host_store(host_bytes)));
  }
  if (config.disk_cache_path) {
    const DiskSize size{config.disk_cache_size, config.shrink_disk_cache};
    if (size.bytes) check_tier_size("disk_cache_size", *size.bytes, cache, *access);
    auto disk = open_disk_store(*config.disk_cache_path, size);
    check_tier_size("the disk_cache_size that the folder has", disk->max_bytes(), cache, *access);
    stack.tiers.push_back(std::make_unique<Tier>("disk", std::move(disk)));
  }
  if (config.store_url) {
    stack.tiers.push_back(
        std::make_unique<Tier>("store", open_shared_store(*config.store_url, config.store_ttl)));
    stack.last_is_shared = true;
    const std::chrono::milliseconds ttl = config.store_ttl.value_or(kDefaultStoreTtl);
    stack.refresh_interval = std::min(stack.refresh_interval, ttl / 2);
  }
  return connect_tiers(std::move(stack), cache, *access, std::move(wake));
}

}  // namespace trtstack
