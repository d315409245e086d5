#pragma once

#include <stdexcept>
#include <string>

namespace trtstack::cuda {

// Kernels that work row by row move 16 bytes at a time.
inline void check_row_width(const char* operation, int width, int most) {
  if (width > 0 && width % 8 == 0 && width <= most) return;
  throw std::invalid_argument(std::string(operation) + " takes rows of a multiple of 8 up to " +
                              std::to_string(most) + " values, not " + std::to_string(width));
}

}  // namespace trtstack::cuda
