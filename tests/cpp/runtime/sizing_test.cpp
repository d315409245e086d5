#include <doctest/doctest.h>

#include <stdexcept>

#include "runtime/ranks/kv_sizing.h"
#include "runtime/ranks/step_sizing.h"

namespace trtstack {
namespace {

using Blocks = std::vector<std::int32_t>;

constexpr std::size_t kKiB = 1024;
constexpr KvGroup kFull{.num_layers = 1, .num_kv_heads = 1, .head_size = 8};  // 1 KiB a block

KvGroup windowed(std::int32_t num_layers, std::int32_t window) {
  KvGroup group = kFull;
  group.num_layers = num_layers;
  group.window = window;
  return group;
}

// By default, memory for 1,000 blocks of one group, of which the device would choose 100.
struct Pools {
  std::vector<KvGroup> groups = {kFull};
  StepLimits limits = {
      .max_slices = 4, .max_tokens = 64, .max_seq_len = 64, .tokens_per_block = 32};
  std::vector<KvRoom> rooms = {{.free_bytes = 1000 * kKiB + 500, .default_bytes = 100 * kKiB}};
  GivenLimits given;

  KvSizes size(const ExecutorConfig& config = {}) const {
    const Engine engine{.limits = {.given = given},
                        .plans = std::vector(rooms.size(), Plan{.kv_groups = groups})};
    return size_kv_pools(engine, config, limits, rooms);
  }
  Blocks blocks(const KvCacheConfig& config = {}) const {
    return size({.kv_cache_config = config}).blocks;
  }
};

// One full layer in six, with 1,800 KiB for the pools and a batch too large to matter.
Pools mostly_windowed(std::int32_t max_seq_len) {
  Pools pools{.groups = {kFull, windowed(5, 64)}, .rooms = {{2000 * kKiB + 500, 2000 * kKiB}}};
  pools.limits.max_slices = 2048;
  pools.limits.max_seq_len = max_seq_len;
  return pools;
}

TEST_CASE("the default pool is the device's choice, less the null block") {
  CHECK(Pools{}.blocks() == Blocks{99});
}

TEST_CASE("where memory is taken on use, old prompts keep to the default unless a size is set") {
  Pools pools;
  pools.limits.max_seq_len = 200 * 32;
  CHECK(pools.size().kept_blocks == Blocks{200});
  pools.rooms.front().grows_on_use = true;
  CHECK(pools.size().kept_blocks == Blocks{99});
  CHECK(pools.size({.max_seq_len = 200 * 32}).kept_blocks == Blocks{99});
  CHECK(pools.size({.kv_cache_config = {.max_tokens = 300 * 32}}).kept_blocks == Blocks{300});
}

TEST_CASE("the default pool grows to one full sequence, as far as memory allows") {
  Pools pools;
  pools.limits.max_seq_len = 200 * 32 + 1;
  CHECK(pools.blocks() == Blocks{201});
  pools.limits.max_seq_len = 1 << 30;
  CHECK(pools.blocks() == Blocks{899});
  CHECK(pools.size().max_seq_len == 899 * 32);
}

TEST_CASE("the smaller of the two limits wins") {
  const Pools pools;
  CHECK(pools.blocks({.max_tokens = 33}) == Blocks{2});
  CHECK(pools.blocks({.free_gpu_memory_fraction = 0.5F}) == Blocks{499});
  CHECK(pools.blocks({.max_tokens = 320, .free_gpu_memory_fraction = 0.5F}) == Blocks{10});
  CHECK(pools.blocks({.max_tokens = INT64_MAX, .free_gpu_memory_fraction = 0.5F}) == Blocks{499});
}

TEST_CASE("the rank with the least room sizes the pools") {
  CHECK(Pools{.rooms = {{900 * kKiB, 90 * kKiB}, {900 * kKiB, 50 * kKiB}}}.blocks() == Blocks{49});
}

TEST_CASE("windowed and full pools get equal bytes") {
  // 299 each if both had the same number.
  CHECK(mostly_windowed(8192).blocks() == Blocks{899, 179});
}

TEST_CASE("a windowed pool keeps pace with a context that is hardly longer") {
  CHECK(mostly_windowed(64).blocks() == Blocks{299, 299});
  CHECK(mostly_windowed(6 * 32).blocks() == Blocks{513, 256});  // 3 blocks of a sequence's 6
}

TEST_CASE("what a full batch cannot use of a windowed pool goes to the full one") {
  Pools pools = mostly_windowed(8192);
  pools.limits.max_slices = 4;
  const std::int32_t most = 2 * (4 * (2 + 2) + 2 * 2);
  CHECK(pools.blocks() == Blocks{1800 - 5 * (most + 1) - 1, most});
}

TEST_CASE("max_tokens is for every pool, as far as memory allows") {
  CHECK(mostly_windowed(64).blocks({.max_tokens = 200 * 32}) == Blocks{200, 200});
  CHECK(mostly_windowed(8192).blocks({.max_tokens = 599 * 32}) == Blocks{599, 239});
}

TEST_CASE("windows alone take all the memory, and hold a sequence of any length") {
  Pools pools{.groups = {windowed(1, 64)}};
  pools.limits.max_seq_len = 1 << 20;
  CHECK(pools.blocks() == Blocks{899});
  CHECK(pools.size().max_seq_len == 1 << 20);
}

TEST_CASE("a max_seq_len that the user gave takes from the windowed pool, or is refused") {
  Pools pools = mostly_windowed(1499 * 32);
  CHECK(pools.size().max_seq_len == 899 * 32);
  CHECK(pools.size({.max_seq_len = 1499 * 32}).blocks == Blocks{1499, 59});
  pools.given.max_seq_len = true;
  CHECK(pools.blocks() == Blocks{1499, 59});

  pools.limits.max_seq_len = 1 << 20;
  CHECK_THROWS_WITH_AS(pools.size(), doctest::Contains("the engine's max_seq_len is 1048576"),
                       std::invalid_argument);
  CHECK(pools.size({.kv_cache_config = {.max_tokens = 64}}).max_seq_len == 64);
}

TEST_CASE("pool limits out of range are refused") {
  const Pools pools;
  CHECK_THROWS_AS(pools.blocks({.max_tokens = 0}), std::invalid_argument);
  CHECK_THROWS_AS(pools.blocks({.free_gpu_memory_fraction = 1.0F}), std::invalid_argument);
  CHECK_THROWS_WITH(pools.blocks({.free_gpu_memory_fraction = 0.001F}),
                    doctest::Contains("no room for the KV cache"));
}

// An output and a row each cost 1 KiB, half of it the device's own.
struct Steps {
  std::vector<std::size_t> free_kib;  // of each rank
  GivenLimits given = {.max_batch_size = false, .max_num_tokens = false};

  // The batch size, and the tokens of a step.
  std::pair<int, int> choose(const ExecutorConfig& config = {}) const {
    Engine engine{.limits = {4096, 4096, 2048, 8192, 32, given}};
    Plan plan{.logits_width = 128, .arena_bytes_per_row = 512};
    plan.kv_groups.emplace_back();
    engine.plans.assign(std::max<std::size_t>(free_kib.size(), 1), plan);
    std::vector<StepRoom> rooms;
    for (const std::size_t free : free_kib) {
      engine.files.push_back({MappedFile("/proc/self/exe"), {}, "", ""});
      rooms.push_back({.free_bytes = free * kKiB, .bytes_per_row = 512, .bytes_per_output = 512});
    }
    const StepLimits limits = choose_step_limits(engine, config, rooms);
    return {limits.max_slices, limits.max_tokens};
  }
};

TEST_CASE("default limits are halved until they fit their parts of the least room") {
  CHECK(Steps{}.choose() == std::pair(2048, 8192));
  CHECK(Steps{{131'072}}.choose() == std::pair(2048, 8192));
  CHECK(Steps{{131'071}}.choose() == std::pair(2048, 4096));
  CHECK(Steps{{65'535}}.choose() == std::pair(1024, 2048));
  CHECK(Steps{{131'072, 16'384}}.choose() == std::pair(512, 1024));
  CHECK(Steps{{0}}.choose() == std::pair(64, 512));
}

TEST_CASE("a limit that the user gave is kept, and the default beside it makes way") {
  const Steps cramped{{0}};
  CHECK(cramped.choose({.max_batch_size = 3000}) == std::pair(3000, 3000));
  CHECK(cramped.choose({.max_num_tokens = 9000}) == std::pair(64, 9000));
  CHECK(cramped.choose({.max_num_tokens = 10}) == std::pair(10, 10));
  CHECK(cramped.choose({.enable_chunked_context = false}) == std::pair(64, 8192));
  CHECK(Steps{{0}, {.max_num_tokens = false}}.choose() == std::pair(2048, 2048));
  CHECK(Steps{{0}, {.max_batch_size = false}}.choose() == std::pair(64, 8192));
}

TEST_CASE("an engine that does not say which limits were given keeps its own") {
  CHECK(Steps{{0}, {}}.choose() == std::pair(2048, 8192));
}

}  // namespace
}  // namespace trtstack
