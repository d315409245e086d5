#pragma once

#include <cstdint>

namespace trtstack::cuda {

// How a step's rows divide into whole texts.
struct Slices {
  int count = 0;
  const std::int32_t* starts = nullptr;  // [count + 1], on the device: the last is all the rows
};

}  // namespace trtstack::cuda
