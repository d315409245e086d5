#include "kv_cache/tiers/fetch_jobs.h"

#include <algorithm>
#include <exception>
#include <mutex>
#include <utility>

#include "kv_cache/tiers/frame.h"

namespace trtstack {
namespace {

void name_shards(Lookup& lookup) {
  Digest link = lookup.start;
  for (TokenSpan rest = lookup.tokens; !rest.empty();
       rest = rest.subspan(lookup.tokens_per_block)) {
    link = block_link(link, rest.first(lookup.tokens_per_block));
    for (std::int32_t group = 0; group < lookup.num_groups; ++group) {
      for (std::int32_t rank = 0; rank < lookup.num_ranks; ++rank) {
        lookup.shards.push_back({.key = shard_key(link, group, rank), .place = {rank, group}});
      }
    }
  }
}

// Passes the shards that this tier lacks on to the next.
void ask_tier(Lookup& lookup, std::size_t tier) {
  std::vector<BlockKey> keys;
  for (const WantedShard& shard : lookup.shards) {
    if (shard.tier == tier) keys.push_back(shard.key);
  }
  if (keys.empty()) return;
  lookup.asking = lookup.tiers[tier];
  const std::vector<bool> found = lookup.tiers[tier]->look_up(keys);
  lookup.asking = nullptr;
  auto is_found = found.begin();
  for (WantedShard& shard : lookup.shards) {
    if (shard.tier == tier && !*is_found++) ++shard.tier;
  }
}

}  // namespace

void Lookup::run() noexcept {
  try {
    if (!abandoned) name_shards(*this);
    for (std::size_t tier = 0; tier < tiers.size() && !abandoned; ++tier) ask_tier(*this, tier);
  } catch (const std::exception&) {
    shards.clear();
  }
  done = true;
}

Load::Load(std::vector<Tier*> tiers, BlockAccess& access, std::vector<WantedShard> shards,
           int num_workers)
    : tiers_(std::move(tiers)),
      access_(access),
      shards_(std::move(shards)),
      num_working_(num_workers),
      arrived_(shards_.size()) {}

void Load::work() noexcept {
  std::vector<std::byte> frame;
  try {
    std::size_t index = next_++;
    while (index < shards_.size() && !stopped_ && load(index, frame)) index = next_++;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the rest is recomputed
  }
  next_ = shards_.size();
  --num_working_;
}

bool Load::load(std::size_t index, std::vector<std::byte>& frame) {
  const WantedShard& shard = shards_[index];
  frame.resize(frame_bytes(access_.shard_bytes(shard.place.rank, shard.place.group)));
  for (std::size_t tier = shard.tier; tier < tiers_.size(); ++tier) {
    const auto payload = tiers_[tier]->read(shard.key, frame);
    if (!payload) continue;
    const std::shared_lock lock(pools_);
    if (stopped_) return false;
    access_.write(shard.place, *payload);
    arrived_[index] = 1;
    return true;
  }
  return false;
}

std::size_t Load::stop() {
  stopped_ = true;
  const std::lock_guard lock(pools_);
  return std::ranges::find(arrived_, 0) - arrived_.begin();
}

}  // namespace trtstack
