#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <doctest/doctest.h>

#include <atomic>

#include "backends/cuda/decode_graphs.h"
#include "backends/cuda/gpu_collective.h"
#include "cuda/ranks/team.h"
#include "cuda/support/data.h"

namespace trtstack::cuda::test {
namespace {

constexpr int kWidth = 1048;  // the last warp has vectors for some lanes only
constexpr int kRows = 5;
constexpr std::size_t kCount = std::size_t{kRows} * kWidth;

// Gives false, and skips the case, where real cards cannot reach each other.
bool has_peers(const GpuCollective& collective) {
  if (collective.peers() == nullptr && !is_emulated())
    trtstack::test::skip_case("needs peer access");
  REQUIRE((collective.peers() != nullptr || !is_emulated()));
  return collective.peers() != nullptr;
}

// The first two ranks cancel, so that the order of the sum shows in its bits.
template <typename T>
std::vector<T> terms_of(int rank, int round) {
  const float scale = rank == 0 ? 1024.0F : rank == 1 ? -1024.0F : 1e-3F;
  std::vector<T> terms;
  for (const float x : random_normal<float>(kCount, 10 * round + (rank == 1 ? 0 : rank))) {
    terms.emplace_back(x * scale + static_cast<float>(terms.size() % 2 * rank));
  }
  return terms;
}

TEST_CASE_TEMPLATE("peer memory gives the bits of NCCL's sum and of the norm", T, __half,
                   __nv_bfloat16) {
  constexpr bool kHalf = std::is_same_v<T, __half>;
  constexpr HalfType kType = kHalf ? HalfType::kFloat16 : HalfType::kBFloat16;
  for_each_team({2, 4}, [&](Team& team) {
    team.run([&](Player& player) {
      GpuCollective collective(player.membership, team.cards, 1, player.allocator, player.stream(),
                               {.opens_peer_memory = true});
      if (!has_peers(collective)) return;
      const std::array inputs{player.upload(terms_of<T>(player.rank(), 0)),
                              player.upload(terms_of<T>(player.rank(), 1))};
      const DeviceBuffer residual = player.upload(random_normal<T>(kCount, 98));
      const DeviceBuffer scale = player.upload(random_normal<float>(kWidth, 99));
      const DeviceBuffer results = player.allocator.device(3 * 2 * kCount, "a test");
      NormArguments norm{.type = kType,
                         .width = kWidth,
                         .epsilon = 1e-5F,
                         .scale = reinterpret_cast<const float*>(scale.get()),
                         .input = results.get(),
                         .residual = residual.get(),
                         .sum = results.get() + 2 * kCount,
                         .output = {results.get() + 4 * kCount}};
      const auto through_peers = [&](int round, bool fuses) {
        launch_peer_all_reduce(*collective.peers(),
                               {kType, norm.rows, kWidth, inputs[round].get(), results.get()},
                               fuses ? &norm : nullptr, player.stream());
        if (!fuses) launch_norm(norm, player.stream());
      };
      const auto results_of = [&](const auto& enqueue) {
        check(cudaMemsetAsync(results.get(), 0, 6 * kCount, player.stream()), "clearing");
        enqueue();
        return player.download<std::uint16_t>(results.get(), 3 * kCount);
      };
      // The rows' turns drift apart, and each call follows one with other inputs.
      for (const int rows : {kRows, 2, kRows}) {
        norm.rows = rows;
        DecodeGraphs graphs;
        graphs.capture(1, player.stream(), [](int) {}, [&] { through_peers(0, true); });
        player.meet();
        const auto expected = results_of([&] {
          collective.all_reduce(kHalf ? DataType::kFloat16 : DataType::kBFloat16, inputs[0].get(),
                                results.get(), std::size_t{1} * rows * kWidth, player.stream());
          launch_norm(norm, player.stream());
        });
        CHECK(expected == results_of([&] {
                through_peers(1, true);
                through_peers(0, false);
              }));
        CHECK(expected == results_of([&] {
                graphs.launch(1, false, player.stream());
                through_peers(1, false);
                graphs.launch(1, false, player.stream());
              }));
        player.meet();
      }
    });
  });
}

TEST_CASE("a rank that fails ends the waits for its rows") {
  for_each_team({2}, [&](Team& team) {
    std::atomic<int> released = 0;
    team.run([&](Player& player) {
      const DeviceBuffer values = player.allocator.device(32, "a test");
      GpuCollective collective(player.membership, team.cards, 1, player.allocator, player.stream(),
                               {.opens_peer_memory = true});
      if (player.rank() == 0 && has_peers(collective)) {
        launch_peer_all_reduce(*collective.peers(),
                               {HalfType::kFloat16, 1, 8, values.get(), values.get() + 16}, nullptr,
                               player.stream());
        CHECK(cudaStreamQuery(player.stream()) == cudaErrorNotReady);
        cudaGetLastError();
      }
      player.meet();
      if (player.rank() == 1) team.group.fail(1, "it was told to");
      check(cudaStreamSynchronize(player.stream()), "waiting");
      ++released;
    });
    CHECK(released == 2);
  });
}

}  // namespace
}  // namespace trtstack::cuda::test
