#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "backends/cuda/decode_graphs.h"
#include "backends/cuda/gpu_collective.h"
#include "cuda/ranks/team.h"

namespace trtstack::cuda::test {
namespace {

// Sizes far apart, so that the order of a sum shows in its bits.
template <typename T>
std::vector<std::uint16_t> terms_of(int rank, std::size_t count) {
  std::mt19937 random(rank == 1 ? 0 : rank);
  std::normal_distribution<float> normal;
  const float scale = rank == 0 ? 4096.0F : rank == 1 ? -4096.0F : 1e-3F;
  std::vector<std::uint16_t> terms(count);
  for (std::size_t i = 0; i < count; ++i) {
    const float offset = i % 2 == 0 ? 0 : static_cast<float>(rank);
    terms[i] = std::bit_cast<std::uint16_t>(T((normal(random) + offset) * scale));
  }
  return terms;
}

template <typename T>
std::vector<std::uint16_t> sum_of(const std::vector<int>& order, std::size_t count) {
  std::vector<float> sums(count);
  for (const int rank : order) {
    const auto terms = terms_of<T>(rank, count);
    for (std::size_t i = 0; i < count; ++i)
      sums[i] += static_cast<float>(std::bit_cast<T>(terms[i]));
  }
  std::vector<std::uint16_t> rounded;
  for (const float sum : sums) rounded.push_back(std::bit_cast<std::uint16_t>(T(sum)));
  return rounded;
}

template <typename T>
void check_all_reduces(std::initializer_list<int> team_sizes) {
  constexpr std::size_t kCount = 8 * 125;  // vectors that neither 2, 3 nor 4 ranks divide
  const DataType type = std::is_same_v<T, __half> ? DataType::kFloat16 : DataType::kBFloat16;
  const AllReduceWays ways[] = {{},
                                {.most_gathered_bytes = 0},
                                {.workspace_bytes = 768},
                                {.workspace_bytes = 768, .most_gathered_bytes = 0}};
  for_each_team(team_sizes, [&](Team& team) {
    std::vector<int> order = team.cards;
    const auto expected = sum_of<T>(order, kCount);
    std::ranges::reverse(order);
    if (order.size() > 2) REQUIRE(expected != sum_of<T>(order, kCount));
    for (const AllReduceWays& sizes : ways) {
      team.run([&](Player& player) {
        GpuCollective collective(player.membership, team.cards, 1, player.allocator,
                                 player.stream(), sizes);
        const DeviceBuffer input = player.upload(terms_of<T>(player.rank(), kCount));
        const DeviceBuffer direct = player.allocator.device(2 * kCount, "a test");
        const DeviceBuffer replayed = player.allocator.device(2 * kCount, "a test");
        const auto sum_into = [&](const DeviceBuffer& output) {
          collective.all_reduce(type, input.get(), output.get(), kCount, player.stream());
        };
        DecodeGraphs graphs;
        graphs.capture(1, player.stream(), [](int) {}, [&] { sum_into(replayed); });
        player.meet();
        sum_into(direct);
        graphs.launch(1, false, player.stream());
        CHECK(player.download<std::uint16_t>(direct.get(), kCount) == expected);
        CHECK(player.download<std::uint16_t>(replayed.get(), kCount) == expected);
      });
    }
  });
}

void check_joined_logits(std::initializer_list<int> team_sizes) {
  constexpr int kRows = 3;
  for_each_team(team_sizes, [&](Team& team) {
    team.run([&](Player& player) {
      const Plan& plan = team.plans[player.rank()];
      std::vector<float> own(std::size_t{kRows} * widest_logits(team.plans), -1);
      for (int row = 0; row < kRows; ++row) {
        const auto first = own.begin() + row * plan.logits_width;
        std::iota(first, first + plan.num_logits, row * plan.vocab_size + plan.first_logit);
      }
      const DeviceBuffer logits = player.upload(own);
      GpuCollective collective(player.membership, team.cards, kRows + 1, player.allocator,
                               player.stream());
      collective.gather_logits(reinterpret_cast<const float*>(logits.get()), kRows,
                               player.stream());
      for (int row = 0; row < kRows; ++row) {
        std::vector<float> expected(plan.vocab_size);
        std::iota(expected.begin(), expected.end(), row * plan.vocab_size);
        const float* whole = collective.whole_logits() + row * whole_logits_width(plan);
        CHECK(player.download<float>(whole, plan.vocab_size) == expected);
      }
    });
  });
}

TEST_CASE_TEMPLATE("every way to all-reduce sums in rank order", T, __half, __nv_bfloat16) {
  check_all_reduces<T>({2, 3, 4});
}

TEST_CASE("uneven, padded logits are joined on every rank") { check_joined_logits({2, 3}); }

// All of NCCL that one GPU can try: loading, a communicator, gathers, exchanges, capture, closing.
TEST_CASE("a lone rank's collectives run, directly and in a graph" *
          doctest::test_suite("one card")) {
  check_all_reduces<__half>({1});
  check_joined_logits({1});
}

TEST_CASE("a rank that fails releases those whose streams wait for it") {
  for_each_team({2, 3}, [&](Team& team) {
    std::atomic<int> released = 0;
    const auto leave_the_others_waiting = [&](Player& player) {
      const DeviceBuffer values = player.allocator.device(32, "a test");
      GpuCollective collective(player.membership, team.cards, 1, player.allocator, player.stream());
      const auto sum = [&] {
        collective.all_reduce(DataType::kFloat16, values.get(), values.get() + 16, 8,
                              player.stream());
      };
      if (player.rank() != 1) sum();
      player.meet();
      if (player.rank() == 1) team.group.fail(1, "it was told to");
      check(cudaStreamSynchronize(player.stream()), "waiting");
      ++released;
      sum();
    };
    CHECK_THROWS_WITH(team.run(leave_the_others_waiting), "rank 1: it was told to");
    CHECK(released == team.group.size());
  });
}

}  // namespace
}  // namespace trtstack::cuda::test
