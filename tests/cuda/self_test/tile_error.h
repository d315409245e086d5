#pragma once

#include <vector>

#include "cuda/support/data.h"
#include "cuda/support/device_array.h"
#include "probes.h"

namespace trtstack::cuda::test {

// multiply_tile's distance from float64.
inline double tile_error(Fault fault) {
  const auto a = random_normal<__half>(16 * 16, 1);
  const auto b = random_normal<__half>(16 * 8, 2);
  std::vector<double> expected(2 * 16 * 8);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    for (std::size_t k = 0; k < 16; ++k) {
      expected[i] += to_double(a[i / 8 % 16 * 16 + k]) * to_double(b[k * 8 + i % 8]);
    }
  }
  const DeviceArray<__half> device_a(a);
  const DeviceArray<__half> device_b(b);
  const DeviceArray<float> c(expected.size());
  multiply_tile(device_a.data(), device_b.data(), c.data(), fault);
  return relative_error(c.download(), expected);
}

}  // namespace trtstack::cuda::test
