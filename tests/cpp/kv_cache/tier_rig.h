// A worker in miniature: pools of bytes that depend on the tokens, a cache, and tiers over stores
// that a test can hold up or break.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "kv_cache/tiers/tier_stack.h"

namespace trtstack::tier_rig {

inline constexpr std::int32_t kTokensPerBlock = 4;
inline constexpr std::int32_t kRanks = 2;

template <typename Condition>
void wait_until(Condition condition) {
  const auto deadline = TierClock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (TierClock::now() > deadline) FAIL("it never happened");
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

// What several workers' tiers can share.
struct Storage {
  std::unique_ptr<BlockStore> values = open_host_store(1U << 24U);
  std::atomic<bool> dead = false;
  std::atomic<bool> holds_touches = false;
  std::atomic<bool> holds_gets = false;
  std::atomic<bool> holds_puts = false;
  std::atomic<int> num_held = 0;  // calls, in all
  std::atomic<int> num_gets = 0;
  std::atomic<int> get_milliseconds = 0;
  std::atomic<int> damage_every = 0;  // gets
};

class StorageClient final : public BlockStore {
 public:
  explicit StorageClient(Storage& storage) : storage_(storage) {}

  std::vector<bool> touch(std::span<const BlockKey> keys) override {
    return reach(storage_.holds_touches).touch(keys);
  }
  std::optional<std::size_t> get(const BlockKey& key, std::span<std::byte> buffer) override {
    const auto size = reach(storage_.holds_gets).get(key, buffer);
    std::this_thread::sleep_for(std::chrono::milliseconds(storage_.get_milliseconds));
    const int count = ++storage_.num_gets;
    if (const int every = storage_.damage_every; every > 0 && count % every == 0) {
      buffer[count % buffer.size()] ^= std::byte{4};
    }
    return size;
  }
  void put(const BlockKey& key, std::span<const std::byte> value) override {
    reach(storage_.holds_puts).put(key, value);
  }
  void erase(const BlockKey& key) override { storage_.values->erase(key); }

 private:
  BlockStore& reach(const std::atomic<bool>& held) {
    if (held) ++storage_.num_held;
    while (held) std::this_thread::sleep_for(std::chrono::microseconds(100));
    if (storage_.dead) throw StoreUnavailable("the test has killed it");
    return *storage_.values;
  }

  Storage& storage_;
};

struct WorkerOptions {
  std::vector<KvPoolInfo> pools = {{.num_blocks = 16}};
  std::string identity = "engine";
  std::size_t staging_bytes = 1U << 20U;
};

class Worker final : private BlockAccess {
 public:
  explicit Worker(const std::vector<Storage*>& storages, WorkerOptions options = {})
      : cache(options.pools, kTokensPerBlock, /*enable_partial_reuse=*/false), options_(options) {
    for (const KvPoolInfo& pool : options.pools) memory_.emplace_back(pool.num_blocks * kRanks);
    TierStack stack{.last_is_shared = true, .staging_bytes = options.staging_bytes};
    for (Storage* storage : storages) {
      stack.tiers.push_back(
          std::make_unique<Tier>("test", std::make_unique<StorageClient>(*storage)));
    }
    tiers = connect_tiers(std::move(stack), cache, *this, [] {});
  }

  FetchStatus poll(std::unique_ptr<Fetch>& fetch, const Tokens& tokens) {
    const auto length = static_cast<std::int32_t>(tokens.size());
    return tiers->fetch(fetch, {scope, TokenSpan(tokens).first(length - 1), length, transfer});
  }

  // Fetches, checks the bytes of every block that it starts with, and computes the rest. Returns
  // how many whole blocks it did not have to compute.
  std::int32_t run(const Tokens& tokens, std::unique_ptr<Fetch> fetch = nullptr) {
    wait_until([&] { return poll(fetch, tokens) == FetchStatus::kDone; });
    const auto length = static_cast<std::int32_t>(tokens.size());
    SequenceKv kv;
    REQUIRE(cache.open(kv, scope, cache.find(scope, TokenSpan(tokens).first(length - 1)), length,
                       length));
    const std::int32_t reused = kv.committed() / kTokensPerBlock;
    for_each_shard(kv, tokens, 0,
                   [](const Digest& held, const Digest& right) { REQUIRE((held == right)); });
    while (kv.length() < length) {
      REQUIRE(cache.append(kv, std::min(kTokensPerBlock, length - kv.length())) > 0);
      for_each_shard(kv, tokens, kv.committed() / kTokensPerBlock,
                     [](Digest& held, const Digest& right) { held = right; });
      cache.commit(kv, TokenSpan(tokens).first(kv.length()));
    }
    cache.close(kv, tokens);
    return reused;
  }

  void flush() const {
    const FlushTicket ticket = tiers->flush();
    wait_until([&] { return tiers->has_flushed(ticket); });
  }

  KvTierStats stats(std::size_t tier = 0) const { return tiers->stats()[tier]; }

  KvCache cache;
  std::string scope = "salt:";
  KvTransfer transfer = KvTransfer::kLocal;

 private:
  template <typename Visit>
  void for_each_shard(const SequenceKv& kv, TokenSpan tokens, std::int32_t first, Visit visit) {
    for (std::int32_t g = 0; g < std::ssize(memory_); ++g) {
      const SequenceKv::Table& table = kv.tables()[g];
      for (std::int32_t i = std::max(first, table.first_held); i < table.size(); ++i) {
        const auto seen = tokens.first(std::min(kv.length(), (i + 1) * kTokensPerBlock));
        for (std::int32_t rank = 0; rank < kRanks; ++rank) {
          Digest right = Hasher().add(std::as_bytes(seen)).finish();
          right[0] = static_cast<std::byte>(g * kRanks + rank);
          right.back() = {};  // the second rank has a byte less
          visit(bytes_of({rank, g, table.blocks[i]}), right);
        }
      }
    }
  }

  Digest& bytes_of(const BlockShard& shard) {
    return memory_[shard.group][shard.block * kRanks + shard.rank];
  }

  std::string identity() const override { return options_.identity; }
  std::int32_t num_ranks() const override { return kRanks; }
  std::size_t shard_bytes(std::int32_t rank, std::int32_t) const override {
    return sizeof(Digest) - rank;
  }
  void read(const BlockShard& shard, std::span<std::byte> destination) override {
    std::copy_n(bytes_of(shard).begin(), destination.size(), destination.begin());
  }
  void write(const BlockShard& shard, std::span<const std::byte> source) override {
    std::ranges::copy(source, bytes_of(shard).begin());
  }

  WorkerOptions options_;
  std::vector<std::vector<Digest>> memory_;  // [KV group][block, rank]

 public:
  std::unique_ptr<KvTiers> tiers;  // last, since its threads use the memory
};

}  // namespace trtstack::tier_rig
