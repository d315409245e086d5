// A shared store in host memory that misbehaves on request.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

namespace trtstack::testing {

struct FakeStoreState {
  std::mutex reads;  // whoever holds it stalls them
  std::mutex writes;
  std::atomic<std::int32_t> num_reads = 0;  // those that have begun
  // Above 0, one call in this many is late, one read finds nothing and one is damaged.
  std::int32_t faulty_every = 0;
};

// A store_url, until the next call. All executors that open it share one store, at first empty.
// The state outlives them.
std::string serve_fake_store(FakeStoreState& state);

}  // namespace trtstack::testing
