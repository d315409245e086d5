// One sequence's fetch, on the executor's thread: look up, choose how much, load, publish.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "kv_cache/tiers/fetch_jobs.h"
#include "kv_cache/tiers/kv_tiers.h"
#include "support/work_queue.h"

namespace trtstack {

// What all fetches share.
struct FetchContext {
  static constexpr int kNumThreads = 4;

  KvCache& cache;
  BlockAccess& access;
  Digest engine;
  std::function<void()> wake;
  std::vector<Tier*> tiers;    // nearest first
  AverageRate recompute;       // of tokens
  std::set<BlockKey> loading;  // for each load, the first key that its sequence lacked
  WorkQueue lookups{kNumThreads};
  WorkQueue loads{kNumThreads};
};

class PrefixFetch final : public Fetch {
 public:
  explicit PrefixFetch(FetchContext& context) : context_(context) {}
  PrefixFetch(const PrefixFetch&) = delete;
  PrefixFetch& operator=(const PrefixFetch&) = delete;
  ~PrefixFetch() override;

  FetchStatus advance(const FetchRequest& request);

 private:
  FetchStatus start_lookup(const FetchRequest& request, const PrefixMatch& match);
  FetchStatus start_load(const FetchRequest& request, const PrefixMatch& match);
  std::optional<double> seconds_per_token(const FetchRequest& request) const;
  FetchCosts costs_from(std::int32_t first_block) const;
  std::span<const WantedShard> shards_of(std::int32_t block) const;
  void end_lookup();
  void end_load();

  FetchContext& context_;
  TierClock::time_point deadline_;  // of the lookup or the load

  std::shared_ptr<Lookup> lookup_;
  std::optional<std::int32_t> searched_from_;  // the first block of the latest lookup
  std::optional<BlockKey> awaited_;            // another sequence's load, waited for only once

  std::shared_ptr<Load> load_;
  std::optional<BlockKey> announced_;  // in FetchContext::loading
  SequenceKv blocks_;
  Tokens tokens_;                             // as far as the load goes
  std::vector<std::int32_t> block_of_shard_;  // [shard of the load]
};

}  // namespace trtstack
