// Ranks on cards of their own, for a test to drive.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <vector>

#include "backends/cuda/handles.h"
#include "backends/cuda/memory.h"
#include "cpp/run_cases.h"
#include "cuda/support/cards.h"
#include "runtime/ranks/collective.h"
#include "runtime/ranks/rank_threads.h"
#include "support/message.h"

namespace trtstack::cuda::test {

// One rank, with its card current.
struct Player {
  int rank() const { return membership.rank; }
  cudaStream_t stream() const { return own_stream.get(); }
  void meet() const { membership.group.meet(rank()); }

  template <typename T>
  DeviceBuffer upload(const std::vector<T>& values) {
    DeviceBuffer buffer = allocator.device(values.size() * sizeof(T), "a test");
    check(cudaMemcpyAsync(buffer.get(), values.data(), values.size() * sizeof(T),
                          cudaMemcpyHostToDevice, stream()),
          "uploading");
    return buffer;
  }

  template <typename T>
  std::vector<T> download(const void* device, std::size_t count) const {
    std::vector<T> values(count);
    check(
        cudaMemcpyAsync(values.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost, stream()),
        "downloading");
    check(cudaStreamSynchronize(stream()), "downloading");
    return values;
  }

  Membership membership;
  Stream own_stream = make_stream();
  Allocator allocator;
};

struct Team {
  // The ranks' ranges of the vocabulary differ in length, and each has some padding.
  explicit Team(int size) : group(size) {
    int vocab_size = 0;
    for (int rank = 0; rank < size; ++rank) {
      const int count = 2501 - 700 * rank;
      cards.push_back(rank);
      plans.push_back({.rank = rank,
                       .world_size = size,
                       .first_logit = vocab_size,
                       .num_logits = count,
                       .logits_width = count + 3 + rank});
      vocab_size += count;
    }
    for (Plan& plan : plans) plan.vocab_size = vocab_size;
  }

  void run(const std::function<void(Player&)>& body) {
    RankThreads(group).run([&](int rank) {
      check(cudaSetDevice(cards[rank]), "choosing the device");
      Player player{{group, rank, plans}};
      body(player);
    });
  }

  RankGroup group;
  std::vector<int> cards;
  std::vector<Plan> plans;
};

// Leaves out the sizes for which there are too few real GPUs, and skips the case if none is left.
inline void for_each_team(std::initializer_list<int> sizes,
                          const std::function<void(Team&)>& body) {
  int cards = 0;
  check(cudaGetDeviceCount(&cards), "counting the GPUs");
  if (is_emulated()) REQUIRE_MESSAGE(std::max(sizes) <= cards, "raise TRTSTACK_EMULATOR_DEVICES");
  if (std::min(sizes) > cards) {
    return trtstack::test::skip_case(message("needs ", std::min(sizes), " GPUs, not ", cards));
  }
  for (const int size : sizes) {
    if (size > cards) {
      MESSAGE("skipped with ", size, " ranks: there are too few GPUs");
      continue;
    }
    INFO("with ", size, " ranks");
    Team team(size);
    body(team);
  }
}

}  // namespace trtstack::cuda::test
