// Blocks go down and come back with the right bytes, or not at all. Worker::run checks the bytes.
#include <numeric>
#include <random>

#include "cpp/kv_cache/tier_rig.h"

namespace trtstack::tier_rig {
namespace {

// Whole blocks, and one token more.
Tokens prompt(std::int32_t num_blocks, TokenId first = 0) {
  Tokens tokens(num_blocks * kTokensPerBlock + 1);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::unique_ptr<Fetch> held_load(Worker& worker, Storage& storage, const Tokens& tokens) {
  storage.holds_gets = true;
  std::unique_ptr<Fetch> fetch;
  wait_until(
      [&] { return worker.poll(fetch, tokens) == FetchStatus::kWaiting && storage.num_held > 0; });
  return fetch;
}

TEST_CASE("a worker reuses what another computed, if the engine and the salt are the same") {
  Storage store;
  Worker first({&store});
  CHECK(first.run(prompt(6)) == 0);
  first.flush();
  CHECK(first.stats().written_blocks == 6 * kRanks);

  CHECK(Worker({&store}, {.identity = "another"}).run(prompt(6)) == 0);
  Worker second({&store});
  CHECK(second.run(prompt(2)) == 2);
  CHECK(second.run(prompt(8)) == 6);
  second.flush();
  CHECK(second.stats().hit_blocks == 6 * kRanks);
  CHECK(second.stats().missed_blocks == 2 * kRanks);
  CHECK(second.stats().written_blocks == 2 * kRanks);
  second.scope = "salt:x";
  CHECK(second.run(prompt(6)) == 0);
}

TEST_CASE("a windowed group fetches only its window") {
  const WorkerOptions options{.pools = {{.num_blocks = 12}, {.num_blocks = 3, .window = 7}}};
  Storage store;
  Worker({&store}, options).run(prompt(10));
  Worker reader({&store}, options);
  CHECK(reader.run(prompt(4)) == 4);
  CHECK(reader.run(prompt(10)) == 10);
  CHECK(reader.stats().hit_blocks == (10 + 2 + 2) * kRanks);
}

TEST_CASE("a damaged block comes from the next tier, and is mended") {
  Storage near, far;
  Worker({&near, &far}).run(prompt(5));
  near.damage_every = 1;
  {
    Worker reader({&near, &far});
    CHECK(reader.run(prompt(5)) == 5);
    CHECK(reader.stats(0).damaged_blocks == 5 * kRanks);
  }
  near.damage_every = 0;
  CHECK(Worker({&near}).run(prompt(5)) == 5);
}

TEST_CASE("a stuck writer holds no block, and loses only what staging has no room for") {
  for (const std::size_t staging_bytes : {1U << 20U, 0U}) {
    Storage store;
    store.holds_puts = true;
    Worker worker({&store}, {.pools = {{.num_blocks = 7}}, .staging_bytes = staging_bytes});
    worker.run(prompt(6));
    worker.run(prompt(6, 100));
    CHECK(worker.cache.stats().used_num_blocks == 0);
    CHECK(!worker.tiers->has_flushed(worker.tiers->flush()));
    store.holds_puts = false;
    worker.flush();
    CHECK((worker.stats().errors > 0) == (staging_bytes == 0));
    CHECK((worker.run(prompt(6)) == 6) == (staging_bytes > 0));
  }
}

TEST_CASE("a load that is abandoned or times out frees its blocks, and never writes to them") {
  Storage store;
  Worker({&store}).run(prompt(6));
  Worker worker({&store}, {.pools = {{.num_blocks = 7}}});
  worker.tiers->record_step(1000, std::chrono::seconds(1));
  auto fetch = held_load(worker, store, prompt(6));
  CHECK(worker.cache.stats().used_num_blocks == 6);
  SUBCASE("abandoned") { fetch.reset(); }
  SUBCASE("timed out") { CHECK(worker.run(prompt(6), std::move(fetch)) == 0); }
  CHECK(worker.cache.stats().used_num_blocks == 0);

  worker.run(prompt(6, 100));
  store.holds_gets = false;
  wait_until([&] { return worker.stats().hit_blocks == store.num_held; });
  CHECK(worker.run(prompt(6, 100)) == 6);
}

TEST_CASE("sequences with one prefix load it once, and another waits for room") {
  Storage store;
  Worker({&store}).run(prompt(6));
  Worker({&store}).run(prompt(12, 100));
  Worker worker({&store});
  auto first = held_load(worker, store, prompt(6));
  std::unique_ptr<Fetch> second, large;
  wait_until([&] {
    REQUIRE(worker.poll(second, prompt(7)) == FetchStatus::kWaiting);
    return worker.poll(large, prompt(12, 100)) == FetchStatus::kNoRoom;
  });
  store.holds_gets = false;
  CHECK(worker.run(prompt(6), std::move(first)) == 6);
  CHECK(worker.run(prompt(7), std::move(second)) == 6);
  CHECK(worker.run(prompt(12, 100), std::move(large)) == 12);
  CHECK(worker.stats().hit_blocks == 18 * kRanks);
}

TEST_CASE(
    "a sequence whose prefix is evicted while it waits for room gives up its turn only once") {
  Storage store;
  Worker({&store}).run(prompt(14));
  Worker worker({&store});
  worker.run(prompt(8));
  SequenceKv hog;
  REQUIRE(worker.cache.open(hog, {}, {}, 1, 16 * kTokensPerBlock));

  std::unique_ptr<Fetch> fetch;
  std::int32_t num_lookups = 0;
  while (worker.cache.append(hog, kTokensPerBlock) > 0) {
    if (worker.poll(fetch, prompt(14)) == FetchStatus::kWaiting) ++num_lookups;
    wait_until([&] { return worker.poll(fetch, prompt(14)) == FetchStatus::kNoRoom; });
  }
  CHECK(num_lookups == 2);
  worker.cache.discard(hog);
  CHECK(worker.run(prompt(14), std::move(fetch)) == 14);
}

TEST_CASE("a dead or silent store is left alone until it answers again") {
  Storage store;
  Worker({&store}).run(prompt(3));
  Worker worker({&store});
  worker.transfer = KvTransfer::kReceive;
  SUBCASE("dead") { store.dead = true; }
  SUBCASE("silent") { store.holds_touches = true; }
  CHECK(worker.run(prompt(1)) == 0);
  CHECK(worker.stats().errors > 0);
  CHECK(worker.tiers->has_flushed(worker.tiers->flush()));
  std::unique_ptr<Fetch> fetch;
  CHECK(worker.poll(fetch, prompt(3)) == FetchStatus::kDone);

  store.dead = store.holds_touches = false;
  wait_until([&] {
    fetch.reset();
    return worker.poll(fetch, prompt(3)) == FetchStatus::kWaiting;
  });
  CHECK(worker.run(prompt(3), std::move(fetch)) == 3);
}

TEST_CASE("a sender stores again what its pool has and the store has lost") {
  Storage store;
  Worker sender({&store});
  sender.run(prompt(5));
  sender.flush();
  store.values = open_host_store(1U << 20U);
  sender.transfer = KvTransfer::kSend;
  CHECK(sender.run(prompt(5)) == 5);
  sender.flush();
  CHECK(Worker({&store}).run(prompt(5)) == 5);
}

TEST_CASE("a tier that proved slower than recomputing is used only by a receiver") {
  Storage store;
  for (const TokenId first : {0, 100, 200}) Worker({&store}).run(prompt(12, first));
  Worker worker({&store});
  store.get_milliseconds = 30;
  CHECK(worker.run(prompt(2)) == 2);
  store.get_milliseconds = 0;

  worker.tiers->record_step(1000, std::chrono::milliseconds(1));
  CHECK(worker.run(prompt(12, 100)) == 0);
  worker.transfer = KvTransfer::kReceive;
  CHECK(worker.run(prompt(12, 200)) == 12);
}

TEST_CASE("the depth that gains most is chosen, across gaps that a window has passed") {
  const KvCache full({{.num_blocks = 9}}, kTokensPerBlock, false);
  const double rate = 1.0 / kTokensPerBlock;  // a second for each block
  CHECK(choose_depth(full, 2, {{0.1}, {0.1}, {3}, {0.1}}, rate) == 4);
  CHECK(choose_depth(full, 0, {{2}, {0.1}, {0.1}}, rate) == 3);
  CHECK(choose_depth(full, 0, {{2}, {2}}, rate) == 0);
  CHECK(choose_depth(full, 0, {{2}, {2}, {kUnobtainable}, {0}}, std::nullopt) == 2);
  const KvCache windowed({{.num_blocks = 9, .window = 5}}, kTokensPerBlock, false);
  CHECK(choose_depth(windowed, 0, {{9}, {kUnobtainable}, {1}, {kUnobtainable}}, rate) == 3);
}

TEST_CASE("random prompts through small pools and faulty tiers get the right bytes") {
  const std::vector<std::vector<KvPoolInfo>> layouts = {
      {{.num_blocks = 12}},
      {{.num_blocks = 4, .window = 9}},
      {{.num_blocks = 14}, {.num_blocks = 3, .window = 6}}};
  std::mt19937 random(2);
  for (const auto& pools : layouts) {
    Storage near{.values = open_host_store(4000), .damage_every = 23};
    Storage far{.damage_every = 41};
    Worker workers[] = {Worker({&near, &far}, {.pools = pools, .staging_bytes = 1000}),
                        Worker({&far}, {.pools = pools})};
    for (int round = 0; round < 100; ++round) {
      Tokens tokens(1 + random() % 44, 0);
      tokens[random() % 6 * tokens.size() / 6] = 1;
      Worker& worker = workers[random() % 2];
      if (random() % 4 == 0) {
        std::unique_ptr<Fetch> abandoned;
        for (int i = 0; i < 3; ++i, std::this_thread::yield()) worker.poll(abandoned, tokens);
      } else {
        worker.run(tokens);
      }
      REQUIRE(worker.cache.stats().used_num_blocks == 0);
    }
    CHECK(workers[1].stats().hit_blocks > 0);
  }
}

}  // namespace
}  // namespace trtstack::tier_rig
