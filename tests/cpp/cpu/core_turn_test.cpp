#include "backends/cpu/core_turn.h"

#include <doctest/doctest.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "support/system_limits.h"

namespace trtstack::cpu {
namespace {

TEST_CASE("steps that fit the cores run together, and a further one waits for them") {
  std::vector<std::unique_ptr<CoreTurn>> running(usable_cores());
  for (auto& turn : running) turn = std::make_unique<CoreTurn>(1);
  CHECK_FALSE(CoreTurn::is_awaited());

  std::atomic<bool> has_run = false;
  const std::jthread wide([&] {
    const CoreTurn turn(usable_cores() + 1);
    has_run = true;
  });
  while (!CoreTurn::is_awaited()) std::this_thread::yield();
  CHECK_FALSE(has_run);
  running.clear();
  const CoreTurn later(1);  // it cannot overtake
  CHECK(has_run);
}

}  // namespace
}  // namespace trtstack::cpu
