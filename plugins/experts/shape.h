// What can be said of a mixture of experts without CUDA.
#pragma once

#include <cstddef>

namespace trtstack::cuda {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerRow = 32;
inline constexpr int kMaxExpertGroups = 32;

struct ExpertsShape {
  int hidden_size = 0;        // a multiple of 32
  int intermediate_size = 0;  // of one expert; a multiple of 32
  int num_experts = 0;        // on all ranks
  int top_k = 0;
  int first_expert = 0;  // this rank holds num_held experts from here on
  int num_held = 0;
};

// Enough for any number of rows up to max_rows.
constexpr std::size_t experts_workspace_bytes(const ExpertsShape& shape, std::size_t max_rows) {
  // Each of a row's choices takes 16 bytes of routing and at most one 16-byte tile. Those that this
  // rank can hold take a 16-bit row of each product's output.
  const std::size_t held = shape.top_k < shape.num_held ? shape.top_k : shape.num_held;
  const std::size_t widths = std::size_t{2} * (shape.hidden_size + shape.intermediate_size);
  return max_rows * (held * widths + std::size_t{32} * shape.top_k);
}

}  // namespace trtstack::cuda
