// Which blocks the cache hands out. The executor's tests check what ends up in them.
#include "kv_cache/kv_cache.h"

#include <doctest/doctest.h>

#include <iterator>
#include <numeric>

namespace trtstack {
namespace {

using Blocks = std::vector<BlockId>;

constexpr std::int32_t kBlockSize = 4;

Tokens counting_from(TokenId first, std::int32_t length) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// A cache of one group, driven as the executor would.
struct Driver {
  explicit Driver(KvPoolInfo pool) : cache({pool}, kBlockSize, /*enable_partial_reuse=*/true) {}

  bool open(SequenceKv& kv, const Tokens& tokens, std::int32_t reserved_length = 0) {
    const auto length = static_cast<std::int32_t>(tokens.size());
    return cache.open(kv, scope, cache.find(scope, TokenSpan(tokens).first(length - 1)), length,
                      std::max(length, reserved_length));
  }

  // Submits a step that takes the sequence to `length` tokens, and returns its table.
  Blocks submit(SequenceKv& kv, std::int32_t length) {
    const std::int32_t start = kv.length();
    REQUIRE(cache.append(kv, length - start) == length - start);
    batch = {.block_tables = {{}}};
    cache.add_to_batch(kv, start, ++step, batch);
    return batch.block_tables.front();
  }

  Blocks compute(SequenceKv& kv, const Tokens& tokens) {
    Blocks table = submit(kv, static_cast<std::int32_t>(tokens.size()));
    cache.step_collected(step);
    cache.commit(kv, tokens);
    return table;
  }

  Blocks run(const Tokens& tokens) {
    SequenceKv kv;
    REQUIRE(open(kv, tokens));
    Blocks table = compute(kv, tokens);
    cache.close(kv, tokens);
    return table;
  }

  std::int32_t cached(const Tokens& tokens) const { return cache.find(scope, tokens).num_tokens; }
  std::int64_t used() const { return cache.stats().used_num_blocks; }

  KvCache cache;
  CacheScope scope = "";
  Batch batch;
  StepId step = 0;
};

TEST_CASE("recycled blocks come before untouched ones, lowest first") {
  Driver driver({.num_blocks = 100});
  driver.scope.reset();
  CHECK(driver.run(counting_from(0, 12)) == Blocks{0, 1, 2});
  CHECK(driver.run(counting_from(0, 16)) == Blocks{0, 1, 2, 3});
  CHECK(driver.cache.num_tree_nodes() == 0);
}

TEST_CASE("whole blocks are shared, and the start of one more is copied") {
  Driver driver({.num_blocks = 100});
  driver.run(counting_from(0, 12));
  Tokens branch = counting_from(0, 10);
  branch.push_back(99);
  CHECK(driver.cached(branch) == 10);
  CHECK(driver.run(branch) == Blocks{0, 1, 3});
  REQUIRE(driver.batch.block_copies.size() == 1);
  CHECK(driver.batch.block_copies[0].source == 2);
  CHECK(driver.batch.block_copies[0].destination == 3);
  CHECK(driver.cached(branch) == 11);
  CHECK(driver.cached(counting_from(0, 12)) == 12);
}

TEST_CASE("a copy that never ran is not published") {
  Driver driver({.num_blocks = 100});
  driver.run(counting_from(0, 4));
  SequenceKv kv;
  const Tokens branch = {0, 1, 9};
  REQUIRE(driver.open(kv, branch));
  driver.cache.close(kv, branch);
  CHECK(driver.used() == 0);
  CHECK(driver.run(counting_from(50, 4)) == Blocks{1});
}

TEST_CASE("eviction takes the least recently used sequence, leaves first") {
  Driver driver({.num_blocks = 6});
  const Tokens first = counting_from(0, 12);
  const Tokens second = counting_from(100, 12);
  driver.run(first);
  driver.run(second);
  SequenceKv toucher;
  REQUIRE(driver.open(toucher, counting_from(0, 13)));
  driver.cache.close(toucher, first);

  driver.run(counting_from(200, 8));
  CHECK(driver.cached(first) == 12);
  CHECK(driver.cached(second) == 4);
}

TEST_CASE("old prompts keep to the kept blocks, and only running sequences take more") {
  Driver driver({.num_blocks = 100, .num_kept_blocks = 6});
  Blocks given_back;
  const auto shrink = [&] {
    while (driver.cache.shrink([&](std::int32_t, BlockId id) { given_back.push_back(id); }))
      continue;
  };
  for (TokenId first = 0; first < 1000; first += 100) {
    CHECK(std::ranges::max(driver.run(counting_from(first, 12))) < 6);
  }
  CHECK(driver.cached(counting_from(800, 12)) == 12);

  const Tokens tokens = counting_from(1000, 80);
  SequenceKv kv;
  REQUIRE(driver.open(kv, tokens));
  const Blocks table = driver.compute(kv, tokens);
  CHECK(std::ranges::max(table) == 19);
  shrink();
  CHECK(given_back.empty());
  driver.cache.close(kv, tokens);
  shrink();
  CHECK(given_back == Blocks(table.rbegin(), table.rend() - 6));
  CHECK(driver.cached(tokens) == 6 * kBlockSize);
  CHECK(std::ranges::max(driver.run(counting_from(2000, 24))) < 6);
}

TEST_CASE("the tree holds no more than the pool can") {
  Driver driver({.num_blocks = 4});
  for (TokenId i = 0; i < 100; ++i) {
    driver.scope = std::to_string(i);
    driver.run(counting_from(i, 6));
  }
  CHECK(driver.cache.num_tree_nodes() == 2 * 3);  // two scopes: a root, a block and a tail
  driver.cache.forget_scope("98");
  driver.cache.forget_scope("99");
  CHECK(driver.cache.num_tree_nodes() == 0);
}

TEST_CASE("blocks that two sequences computed at once are kept once") {
  Driver driver({.num_blocks = 100});
  const Tokens tokens = counting_from(0, 9);
  SequenceKv a;
  SequenceKv b;
  REQUIRE((driver.open(a, tokens) && driver.open(b, tokens)));
  driver.compute(a, tokens);
  CHECK(driver.compute(b, tokens) == Blocks{3, 4, 5});
  CHECK(driver.submit(b, 10) == Blocks{0, 1, 5});
  CHECK(driver.used() == 4);
}

TEST_CASE("a block is not handed out while a step that names it is in flight") {
  Driver driver({.num_blocks = 2});
  SequenceKv kv;
  const Tokens tokens = counting_from(0, 8);
  REQUIRE(driver.open(kv, tokens));
  driver.submit(kv, 8);
  driver.cache.close(kv, tokens);
  CHECK_FALSE(driver.open(kv, {1}));

  const std::uint64_t version = driver.cache.room_version();
  driver.cache.step_collected(driver.step);
  CHECK(driver.cache.room_version() != version);
  CHECK(driver.cached(tokens) == 0);  // never committed
  CHECK(driver.open(kv, tokens));
}

TEST_CASE("tokens that are rolled back free their blocks and are never published") {
  Driver driver({.num_blocks = 100});
  const Tokens drafted = counting_from(0, 14);
  const Tokens accepted = counting_from(0, 6);
  SequenceKv kv;
  REQUIRE(driver.open(kv, {0}));
  driver.submit(kv, 14);
  driver.cache.step_collected(driver.step);
  driver.cache.commit(kv, accepted);
  driver.cache.roll_back(kv, 6);
  CHECK(driver.used() == 2);
  CHECK(driver.submit(kv, 9) == Blocks{0, 1, 2});
  driver.cache.close(kv, drafted);
  CHECK(driver.cached(drafted) == 6);
}

TEST_CASE("a reservation is kept from others, and a shared block counts once") {
  Driver driver({.num_blocks = 6});
  const Tokens tokens = counting_from(0, 9);
  SequenceKv a;
  SequenceKv b;
  REQUIRE(driver.open(a, tokens, 16));
  driver.compute(a, tokens);
  CHECK_FALSE(driver.open(b, counting_from(100, 9)));
  REQUIRE(driver.open(b, tokens));
  CHECK(driver.cache.append(b, 100) == 8);  // its own block, and the one that nobody reserved
  CHECK(driver.cache.append(a, 100) == 7);
}

TEST_CASE("a windowed group releases what has left the window") {
  Driver driver({.num_blocks = 3, .window = 6});
  CHECK(driver.cache.max_sequence_length() > 1'000'000);
  SequenceKv kv;
  REQUIRE(driver.open(kv, {0}, 1000));
  Blocks table;
  for (std::int32_t length = 1; length <= 20; ++length) {
    table = driver.compute(kv, counting_from(0, length));
  }
  CHECK(table == Blocks{kReleasedBlock, kReleasedBlock, kReleasedBlock, 0, 1});
  CHECK(driver.cached(counting_from(0, 20)) == 20);
  CHECK(driver.cached(counting_from(0, 16)) == 16);
  CHECK(driver.cached(counting_from(0, 12)) == 0);  // its window's first block was evicted
}

TEST_CASE("a pool smaller than its window bounds the length") {
  CHECK(Driver({.num_blocks = 2, .window = 6}).cache.max_sequence_length() == 8);
}

TEST_CASE("discarding a sequence uncaches all that it read") {
  Driver driver({.num_blocks = 100});
  const Tokens tokens = counting_from(0, 10);
  driver.run(tokens);
  SequenceKv kv;
  REQUIRE(driver.open(kv, tokens));
  driver.cache.discard(kv);
  CHECK(driver.cached(tokens) == 0);
  CHECK(driver.cache.num_tree_nodes() == 0);
  CHECK(driver.used() == 0);
}

}  // namespace
}  // namespace trtstack
