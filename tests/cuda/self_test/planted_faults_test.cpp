// Each fault that the emulator is there to catch, planted in a kernel.
#include <doctest/doctest.h>

#include <cmath>
#include <string>
#include <vector>

#include "common/device_properties.h"
#include "cuda/emulator/api.h"
#include "cuda/support/cards.h"
#include "tile_error.h"

namespace trtstack::cuda::test {
namespace {

template <typename Body>
void check_reported(const char* words, Body body) {
  CHECK_THROWS_WITH(body(), doctest::Contains(words));
  emulator::clear_fault();
}

// The faulty kernel reads what a correct one has just written.
void check_reported(const char* words, Fault fault) {
  const DeviceArray<int> first(std::vector<int>(2 * kRunLength));
  const DeviceArray<int> second(first.size());
  const DeviceArray<int> third(first.size());
  reverse_runs(first.data(), second.data(), 2, Fault::kNone);
  reverse_runs(second.data(), third.data(), 2, fault);
  check_reported(words, [&] { return third.download(); });
}

}  // namespace

TEST_CASE("a swapped fragment gives a wrong product") {
  CHECK(tile_error(Fault::kSwappedFragment) > 0.5);
}

TEST_CASE("a copy that was not waited for has not landed") {
  CHECK(std::isnan(tile_error(Fault::kMissingAsyncWait)));
  CHECK(std::isnan(tile_error(Fault::kMissingWarpBarrier)));
}

TEST_CASE("faulty barriers are reported") {
  check_reported("with no barrier between", Fault::kMissingBarrier);
  check_reported("divergent barrier", Fault::kDivergentBarrier);
  check_reported("deadlock", Fault::kDeadlock);
}

TEST_CASE("accesses out of bounds are reported") {
  check_reported("of an allocation of 1024", Fault::kBlockIndexOffByOne);
  check_reported("offset 512 of 512 bytes of shared memory", Fault::kSharedOverrun);

  int on_host = 0;
  store(&on_host, 0, 1, nullptr);
  check_reported("no live device", [] { check(cudaDeviceSynchronize(), "running"); });
}

TEST_CASE("misaligned accesses are reported") {
  check_reported("misaligned", Fault::kMisalignedLoad);
  check_reported("misaligned", [] { return tile_error(Fault::kMisalignedCopy); });
}

TEST_CASE("running ahead of the previous kernel is reported") {
  check_reported("was never called", Fault::kNoWait);
  check_reported("is read before wait_for_previous_kernel", Fault::kReadBeforeWait);
  check_reported("is written before wait_for_previous_kernel", Fault::kWriteBeforeWait);
}

TEST_CASE("a fault stays with the device") {
  store(nullptr, 0, 1, nullptr);
  CHECK(cudaDeviceSynchronize() != cudaSuccess);
  check_reported("allocating", [] { return DeviceArray<int>(1); });
}

TEST_CASE("a launch must fit the card") {
  const DeviceArray<int> out(1);
  check_reported("block of 1025", [&] { store(out.data(), 0, 1, nullptr, 1025); });
  for_each_card({80, 86, 90}, [&] {
    const DeviceProperties card = current_device_properties();
    CHECK(card.max_shared_bytes == (card.sm == 80 ? 163 : card.sm == 86 ? 99 : 227) * 1024);
    store(out.data(), 0, card.sm, nullptr, 1024, card.max_shared_bytes);
    CHECK(out.download()[0] == card.sm);
    check_reported("shared memory exceed",
                   [&] { store(out.data(), 0, 1, nullptr, 32, card.max_shared_bytes + 1); });
  });
}

}  // namespace trtstack::cuda::test
