#include "backends/cpu/number_formats.h"

#include <doctest/doctest.h>

#include <cmath>

namespace trtstack::cpu {
namespace {

// Walks all finite values, and the floats at and on either side of each midpoint.
template <class Narrow>
int count_faults(int mantissa_bits, int bias) {
  const auto value_of = [&](int code) {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  int faults = 0;
  for (int code = 0; code < (2 * bias + 1) << mantissa_bits; ++code) {
    const auto value = static_cast<float>(value_of(code));
    const auto midpoint = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    faults += static_cast<float>(Narrow(-value)) != -value;
    faults += Narrow(std::nextafter(midpoint, 0.0F)).bits != code;
    faults += Narrow(midpoint).bits != code + code % 2;
    faults += Narrow(std::nextafter(midpoint, INFINITY)).bits != code + 1;
  }
  faults += static_cast<float>(Narrow(-INFINITY)) != -INFINITY;
  faults += !std::isnan(static_cast<float>(Narrow(std::bit_cast<float>(0x7FFFFFFF))));
  return faults;
}

TEST_CASE("16-bit floats round to nearest, ties to even") {
  CHECK(count_faults<Float16>(10, 15) == 0);
  CHECK(count_faults<BFloat16>(7, 127) == 0);
}

TEST_CASE("E4M3 rounds to nearest, ties to even, and saturates") {
  const auto value_of = [](int code) {
    return std::ldexp(static_cast<float>(code % 8 + (code < 8 ? 0 : 8)),
                      std::max(code / 8, 1) - 10);
  };
  for (int code = 0; code < 0x7E; ++code) {
    const float midpoint = (value_of(code) + value_of(code + 1)) / 2;
    CHECK(static_cast<float>(Float8(-value_of(code))) == -value_of(code));
    CHECK(Float8(std::nextafter(midpoint, 0.0F)).bits == code);
    CHECK(Float8(midpoint).bits == code + code % 2);
    CHECK(Float8(std::nextafter(midpoint, INFINITY)).bits == code + 1);
  }
  CHECK(static_cast<float>(Float8(470)) == 448);
  CHECK(static_cast<float>(Float8(-INFINITY)) == -448);
}

}  // namespace
}  // namespace trtstack::cpu
