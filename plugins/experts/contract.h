// What the contract and the shell of the TensorRT plugin Experts both read from its fields.
#pragma once

#include <algorithm>

#include "experts/shape.h"
#include "tensorrt/contract.h"

namespace trtstack::tensorrt {

inline cuda::ExpertsShape experts_shape_of(const Fields& fields) {
  const std::int32_t num_experts = fields.in_range("num_experts", 1, cuda::kMaxExperts);
  const std::int32_t first = fields.in_range("first_expert", 0, num_experts - 1);
  return {.hidden_size = fields.multiple_of("hidden_size", 32),
          .intermediate_size = fields.multiple_of("intermediate_size", 32),
          .num_experts = num_experts,
          .top_k = fields.in_range("top_k", 1, std::min(num_experts, cuda::kMaxExpertsPerRow)),
          .first_expert = first,
          .num_held = fields.in_range("num_held", 1, num_experts - first)};
}

// How one of an expert's two matrices is stored. Its fields start with "gate_up_" or "down_".
struct ExpertFormat {
  ExpertFormat(const Fields& fields, std::string_view matrix)
      : bits(fields.integer(message(matrix, "_bits"))),
        group_size(fields.integer(message(matrix, "_group_size"))),
        e4m3(fields.flag(message(matrix, "_e4m3"))),
        zero_points(fields.flag(message(matrix, "_zero_points"))) {}

  std::int32_t bits;        // 4, 8, or 16 for the activations' type
  std::int32_t group_size;  // a whole row, unless there are 4 bits
  bool e4m3;                // whether 8 bits are floating-point
  bool zero_points;
};

}  // namespace trtstack::tensorrt
