// Finding a usable GPU.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/device.h"

namespace trtstack::cuda {

// The calling thread's current device. Throws std::runtime_error, saying what to change, when
// there is no driver or card, or when either is too old.
int find_card(std::string_view target);

// A card for each rank, from `first` on. Throws std::runtime_error unless there are enough, and all
// of one kind: each rank draws the tokens for itself, and they must agree.
std::vector<int> choose_cards(int first, int num_ranks);

// What of a card the kernels' bits may depend on.
std::string kind_of_card(int card);

Processor describe_current_card();

}  // namespace trtstack::cuda
