// The floating-point types that weights and the KV cache are stored in.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "runtime/engine/plan.h"

namespace trtstack::cpu {

// Each converts to float exactly, and from float to the nearest value, ties to even.

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = wide + 0x7FFFU + ((wide >> 16U) & 1U);
    const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
    bits = static_cast<std::uint16_t>(is_nan ? 0x7FC0U : rounded >> 16U);
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7FFFFFFFU;
    std::uint32_t narrow = 0;
    if (magnitude >= std::bit_cast<std::uint32_t>(0x1p16F)) {
      narrow = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
      // Floats near 0.5 are spaced like float16's subnormals, so this sum does the rounding.
      narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
    } else {
      narrow = (magnitude - (112U << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<std::uint16_t>(narrow | ((wide >> 16U) & 0x8000U));
  }
  explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    const auto rebiased =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude << 13U) * 0x1p112F);
    const std::uint32_t not_finite = magnitude >= 0x7C00U ? 0x7F800000U : 0U;
    return std::bit_cast<float>(rebiased | not_finite | ((bits & 0x8000U) << 16U));
  }
};

// E4M3. What is too large, or NaN, becomes 448. Nothing writes the code for NaN, which reads as
// 480.
struct Float8 {
  std::uint8_t bits;

  Float8() = default;
  explicit Float8(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7FFFFFFFU;
    std::uint32_t narrow = 0x7EU;
    if (magnitude < std::bit_cast<std::uint32_t>(0x1p-6F)) {
      narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xFU;
    } else if (magnitude < std::bit_cast<std::uint32_t>(448.0F)) {
      narrow = (magnitude - (120U << 23U) + 0x7FFFFU + ((magnitude >> 20U) & 1U)) >> 20U;
    }
    bits = static_cast<std::uint8_t>(narrow | ((wide >> 24U) & 0x80U));
  }
  explicit operator float() const {
    const std::uint32_t wide = ((bits & 0x80U) << 24U) | ((bits & 0x7FU) << 20U);
    return std::bit_cast<float>(wide) * 0x1p120F;
  }
};

// Calls visit(T{}), where T is the C++ type of a floating-point DataType.
template <class Visitor>
void visit_float_type(DataType type, const Visitor& visit) {
  switch (type) {
    case DataType::kFloat32:
      return visit(float{});
    case DataType::kFloat16:
      return visit(Float16{});
    case DataType::kBFloat16:
      return visit(BFloat16{});
    case DataType::kFloat8E4M3:
      return visit(Float8{});
    default:
      throw std::logic_error(std::string(name_of(type)) + " is not a floating-point type");
  }
}

}  // namespace trtstack::cpu
