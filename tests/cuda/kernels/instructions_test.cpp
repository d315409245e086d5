// These run on a real card too, which shows that the emulator means what the hardware means.
#include <doctest/doctest.h>

#include <cstdint>
#include <numeric>
#include <vector>

#include "cuda/self_test/tile_error.h"

namespace trtstack::cuda::test {

TEST_CASE("cp.async, ldmatrix, movmatrix and mma multiply a tile") {
  CHECK(tile_error(Fault::kNone) < 1e-6);
}

TEST_CASE("a barrier passes shared memory between warps") {
  std::vector<int> values(3 * kRunLength);
  std::iota(values.begin(), values.end(), 0);
  const DeviceArray<int> in(values);
  const DeviceArray<int> out(values.size());
  reverse_runs(in.data(), out.data(), 3, Fault::kNone);
  for (int& value : values) value ^= kRunLength - 1;
  CHECK(out.download() == values);
}

TEST_CASE("shuffles, votes and reductions") {
  const DeviceArray<Exchanges> out(64);
  exchange(out.data());
  const std::vector<Exchanges> results = out.download();
  for (int thread = 0; thread < 64; ++thread) {
    const Exchanges& result = results[thread];
    CHECK(result.broadcast == thread / 8 * 8 + 3);
    CHECK(result.butterfly == (thread ^ 5));
    CHECK(result.up == (thread % 16 < 2 ? thread : thread - 2));
    CHECK(result.down == (thread % 32 >= 30 ? thread : thread + 2));
    CHECK(result.block_sum == 63 * 64 / 2);
    CHECK(result.odd_threads == 32);
    CHECK(result.ballot == 0x11111111U);
  }
}

TEST_CASE("widening e4m3 by shifts is exact for every finite value") {
  const DeviceArray<std::uint16_t> out(2 * 256);
  widen_e4m3(out.data());
  const std::vector<std::uint16_t> halves = out.download();
  for (int bits = 0; bits < 256; ++bits) {
    if ((bits & 0x7F) != 0x7F) CHECK(halves[bits] == halves[256 + bits]);
  }
}

}  // namespace trtstack::cuda::test
