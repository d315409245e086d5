#include "backends/cuda/block_copier.h"

#include <doctest/doctest.h>

#include <future>
#include <random>

#include "backends/cuda/decode_graphs.h"
#include "cuda/ranks/team.h"
#include "paged_attention/paged_attention.h"

namespace trtstack::cuda::test {
namespace {

// The kernel that copies blocks inside a pool is the judge of where a block lies.
void check_block_copies(std::initializer_list<int> sizes) {
  constexpr int kBlocks = 5;
  constexpr int kTokensPerBlock = 16;
  const KvGroup group{.num_layers = 3, .num_kv_heads = 1, .head_size = 64};
  const std::size_t bytes = group.bytes_per_token() * kTokensPerBlock;
  for_each_team(sizes, [&](Team& team) {
    team.run([&](Player& player) {
      const DeviceBuffer pool = player.upload(std::vector<std::byte>(bytes * (kBlocks + 1)));
      const DeviceBuffer one_to_four = player.upload(std::vector<std::int32_t>{1, 4});
      check(cudaStreamSynchronize(player.stream()), "uploading");
      const MemoryMap memory{.kv_pools = {{pool.get(), kBlocks}}};
      BlockCopier copier(player.rank(), {.kv_groups = {group}}, kTokensPerBlock, memory,
                         player.allocator);
      std::vector<std::byte> written(bytes);
      std::mt19937 random(player.rank());
      for (std::byte& byte : written) byte = static_cast<std::byte>(random());

      DecodeGraphs graphs;
      graphs.capture(
          1, player.stream(), [](int) {},
          [&] {
            std::async(std::launch::async, [&] { copier.write(0, 1, written); }).get();
            launch_block_copies(pool.get(), group.num_layers, kBlocks + 1, bytes / group.num_layers,
                                reinterpret_cast<const std::int32_t*>(one_to_four.get()), 1,
                                player.stream());
          });
      graphs.launch(1, false, player.stream());
      check(cudaStreamSynchronize(player.stream()), "copying");
      for (BlockId block = 0; block < kBlocks; ++block) {
        std::vector<std::byte> read(bytes);
        std::async(std::launch::async, [&] { copier.read(0, block, read); }).get();
        CHECK(read == (block == 1 || block == 4 ? written : std::vector<std::byte>(bytes)));
      }
    });
  });
}

TEST_CASE("another thread moves whole blocks, also during a capture" *
          doctest::test_suite("one card")) {
  check_block_copies({1});
}

TEST_CASE("each rank's blocks are moved on its own card") { check_block_copies({2}); }

}  // namespace
}  // namespace trtstack::cuda::test
