// Finding a usable GPU.
#pragma once

#include <string_view>

namespace trtstack::cuda {

// The calling thread's current device. Throws std::runtime_error, saying what to change, when
// there is no driver or card, or when either is too old.
int find_card(std::string_view target);

}  // namespace trtstack::cuda
