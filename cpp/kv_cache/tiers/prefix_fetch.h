// One sequence's fetch, on the executor's thread: look up, choose how much, load, publish.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "kv_cache/tiers/fetch_jobs.h"
#include "kv_cache/tiers/frame.h"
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

  ~PrefixFetch() override {
    end_lookup();
    end_load();
  }

  FetchStatus advance(const FetchRequest& request) {
    if (load_ != nullptr) {
      if (!load_->is_done() && TierClock::now() < deadline_) return FetchStatus::kWaiting;
      end_load();
      return FetchStatus::kDone;
    }
    if (lookup_ != nullptr && !lookup_->done) {
      if (TierClock::now() < deadline_) return FetchStatus::kWaiting;
      if (Tier* tier = lookup_->asking) tier->mark_down("a lookup took too long");
      end_lookup();
      return FetchStatus::kDone;
    }
    if (awaited_ && context_.loading.contains(*awaited_)) return FetchStatus::kWaiting;

    const PrefixMatch match =
        context_.cache.find_whole_blocks(std::string(request.scope), request.tokens);
    if (!searched_from_) return start_lookup(request, match);
    // While a sequence waits for room, the pool may lose blocks that no lookup has covered. Others
    // overtake it during a lookup, so a second one covers them all.
    if (std::ssize(match.path) < *searched_from_) return start_lookup(request, {});
    const FetchStatus status = lookup_ != nullptr ? start_load(request, match) : FetchStatus::kDone;
    if (status == FetchStatus::kDone || load_ != nullptr) end_lookup();
    return status;
  }

 private:
  static constexpr std::chrono::seconds kLookupTimeout{1};
  // A load may last as long as recomputing would, and at least this long.
  static constexpr Seconds kMinLoadTimeout{1};
  static constexpr Seconds kMinUnweighedLoadTimeout{10};

  static int num_load_workers() {
    return std::clamp<int>(std::thread::hardware_concurrency(), 1, FetchContext::kNumThreads);
  }

  FetchStatus start_lookup(const FetchRequest& request, const PrefixMatch& match) {
    end_lookup();
    searched_from_ = static_cast<std::int32_t>(match.path.size());
    const std::int32_t block_size = context_.cache.tokens_per_block();
    TokenSpan missing = request.tokens.subspan(match.num_tokens);
    missing = missing.first(missing.size() - missing.size() % block_size);
    if (missing.empty()) return FetchStatus::kDone;

    auto lookup = std::make_shared<Lookup>();
    const auto rate = seconds_per_token(request);
    const double budget = rate ? *rate * std::ssize(missing) + kTieSeconds : kUnobtainable;
    for (Tier* tier : context_.tiers) {
      if (tier->is_up() && tier->seconds_per_lookup() < budget) lookup->tiers.push_back(tier);
    }
    if (lookup->tiers.empty()) return FetchStatus::kDone;
    lookup->start = match.path.empty() ? scope_link(context_.engine, request.scope)
                                       : match.path.back()->in_tiers.link;
    lookup->tokens.assign(missing.begin(), missing.end());
    lookup->tokens_per_block = block_size;
    lookup->num_groups = static_cast<std::int32_t>(context_.cache.num_groups());
    lookup->num_ranks = context_.access.num_ranks();

    context_.lookups.post([lookup, &wake = context_.wake] {
      lookup->run();
      wake();
    });
    lookup_ = std::move(lookup);
    deadline_ = TierClock::now() + kLookupTimeout;
    return FetchStatus::kWaiting;
  }

  FetchStatus start_load(const FetchRequest& request, const PrefixMatch& match) {
    KvCache& cache = context_.cache;
    const auto first_block = static_cast<std::int32_t>(match.path.size());
    const auto rate = seconds_per_token(request);
    const std::int32_t depth = choose_depth(cache, first_block, costs_from(first_block), rate);
    if (depth == first_block) return FetchStatus::kDone;

    const BlockKey first_key = shards_of(first_block).front().key;
    if (!awaited_ && context_.loading.contains(first_key)) {
      awaited_ = first_key;
      return FetchStatus::kWaiting;
    }
    const TokenSpan tokens = request.tokens.first(depth * cache.tokens_per_block());
    tokens_.assign(tokens.begin(), tokens.end());
    if (!cache.begin_restore(blocks_, std::string(request.scope), match, depth,
                             request.reserved_length)) {
      return FetchStatus::kNoRoom;
    }

    std::vector<WantedShard> shards;
    for (std::int32_t block = first_block; block < depth; ++block) {
      for (WantedShard shard : shards_of(block)) {
        shard.place.block = cache.restored_block(blocks_, shard.place.group, block);
        if (shard.place.block == kReleasedBlock) continue;
        shards.push_back(shard);
        block_of_shard_.push_back(block);
      }
    }
    const int num_workers = num_load_workers();
    load_ = std::make_shared<Load>(lookup_->tiers, context_.access, std::move(shards), num_workers);
    for (int i = 0; i < num_workers; ++i) {
      context_.loads.post([load = load_, &wake = context_.wake] {
        load->work();
        if (load->is_done()) wake();
      });
    }
    if (context_.loading.insert(first_key).second) announced_ = first_key;

    const Seconds to_recompute(
        context_.recompute.seconds_for(std::ssize(tokens) - match.num_tokens).value_or(0));
    const Seconds timeout =
        std::max(to_recompute, rate ? kMinLoadTimeout : kMinUnweighedLoadTimeout);
    deadline_ = TierClock::now() + std::chrono::ceil<TierClock::duration>(timeout);
    return FetchStatus::kWaiting;
  }

  std::optional<double> seconds_per_token(const FetchRequest& request) const {
    if (request.transfer == KvTransfer::kReceive) return std::nullopt;
    return context_.recompute.seconds_for(1);
  }

  FetchCosts costs_from(std::int32_t first_block) const {
    std::vector<double> seconds_per_byte;  // [tier], and then for none
    seconds_per_byte.reserve(lookup_->tiers.size() + 1);
    for (const Tier* tier : lookup_->tiers) {
      seconds_per_byte.push_back(tier->is_up() ? tier->seconds_per_byte() / num_load_workers()
                                               : kUnobtainable);
    }
    seconds_per_byte.push_back(kUnobtainable);

    FetchCosts costs;
    for (std::int32_t block = first_block; !shards_of(block).empty(); ++block) {
      std::vector<double>& cost = costs.emplace_back(lookup_->num_groups);
      for (const auto& [key, tier, place] : shards_of(block)) {
        const std::size_t bytes = frame_bytes(context_.access.shard_bytes(place.rank, place.group));
        cost[place.group] += seconds_per_byte[tier] * static_cast<double>(bytes);
      }
    }
    return costs;
  }

  // Empty beyond the end of the lookup.
  std::span<const WantedShard> shards_of(std::int32_t block) const {
    const std::size_t count = lookup_->num_groups * lookup_->num_ranks;
    const std::size_t offset = (block - *searched_from_) * count;
    if (offset >= lookup_->shards.size()) return {};
    return std::span(lookup_->shards).subspan(offset, count);
  }

  void end_lookup() {
    if (lookup_ != nullptr) std::exchange(lookup_, nullptr)->abandoned = true;
  }

  // Keeps the blocks before the first that is incomplete.
  void end_load() {
    if (load_ == nullptr) return;
    const std::size_t num_arrived = std::exchange(load_, nullptr)->stop();
    if (num_arrived < block_of_shard_.size()) {
      tokens_.resize(block_of_shard_[num_arrived] * context_.cache.tokens_per_block());
    }
    block_of_shard_.clear();
    if (announced_) context_.loading.erase(*std::exchange(announced_, std::nullopt));
    context_.cache.end_restore(blocks_, tokens_);
  }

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
