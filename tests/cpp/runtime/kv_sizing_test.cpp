#include "runtime/kv_sizing.h"

#include <doctest/doctest.h>

#include <stdexcept>

namespace trtstack {
namespace {

// Memory for 1,000 blocks, of which the device would choose 100.
const KvBudget kBudget{.pools = {{.bytes_per_block = 1000}},
                       .tokens_per_block = 32,
                       .max_seq_len = 64,
                       .free_bytes = 1'000'500,
                       .default_bytes = 100'000};

TEST_CASE("the default pool is the device's choice, less the null block") {
  CHECK(count_kv_blocks({}, kBudget) == 99);
}

TEST_CASE("the default pool grows to one full sequence, as far as memory allows") {
  KvBudget budget = kBudget;
  budget.max_seq_len = 200 * 32 + 1;
  CHECK(count_kv_blocks({}, budget) == 201);
  budget.max_seq_len = 1 << 30;
  CHECK(count_kv_blocks({}, budget) == 899);
}

TEST_CASE("the smaller of the two limits wins") {
  CHECK(count_kv_blocks({.max_tokens = 33}, kBudget) == 2);
  CHECK(count_kv_blocks({.free_gpu_memory_fraction = 0.5F}, kBudget) == 499);
  CHECK(count_kv_blocks({.max_tokens = 320, .free_gpu_memory_fraction = 0.5F}, kBudget) == 10);
  CHECK(count_kv_blocks({.max_tokens = INT64_MAX, .free_gpu_memory_fraction = 0.5F}, kBudget) ==
        499);
}

TEST_CASE("what a windowed pool cannot use goes to the full one") {
  const KvGroup full{.num_layers = 1, .num_kv_heads = 1, .head_size = 8};  // 1,024 bytes a block
  KvGroup windowed = full;
  windowed.num_layers = 5;
  windowed.window = 64;
  const StepLimits limits{.max_slices = 4, .max_tokens = 64, .tokens_per_block = 32};
  KvBudget budget = kBudget;
  budget.pools = pool_demands(std::vector{windowed, full}, limits);
  CHECK(budget.pools[0].most_blocks == 2 * (4 * (2 + 2) + 2 * 2));
  budget.default_bytes = std::size_t{600} * 1024;
  CHECK(count_kv_blocks({}, budget) == 600 - 5 * 41 - 1);  // 99 if both had the same number
  budget.default_bytes = std::size_t{60} * 1024;
  CHECK(count_kv_blocks({}, budget) == 9);
  CHECK(pool_demands(std::vector{windowed}, limits)[0].most_blocks == kMaxKvBlocks);
}

TEST_CASE("limits out of range are refused") {
  CHECK_THROWS_AS(count_kv_blocks({.max_tokens = 0}, kBudget), std::invalid_argument);
  CHECK_THROWS_AS(count_kv_blocks({.free_gpu_memory_fraction = 1.0F}, kBudget),
                  std::invalid_argument);
  CHECK_THROWS_WITH(count_kv_blocks({.free_gpu_memory_fraction = 0.001F}, kBudget),
                    doctest::Contains("no room for the KV cache"));
}

}  // namespace
}  // namespace trtstack
