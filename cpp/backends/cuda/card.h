// Finding a usable GPU.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/ranks/device.h"

namespace trtstack::cuda {

// What this library was compiled with and for, as in "CUDA 13.0, for 89-real 90a-real".
std::string compiled_for();

// Each gives the cause and the fix, unless this library runs with that driver or on that card.
std::optional<std::string> driver_mismatch(int driver_version);
std::optional<std::string> card_mismatch(int sm);

// The calling thread's current device. Throws std::runtime_error, saying what to change, when
// there is no driver or card, or on a mismatch with either.
int find_card(std::string_view target);

// A card for each rank, from `first` on. Throws std::runtime_error unless there are enough, and all
// of one kind: each rank draws the tokens for itself, and they must agree.
std::vector<int> choose_cards(int first, int num_ranks);

// What of a card the kernels' bits may depend on.
std::string kind_of_card(int card);

Processor describe_current_card();

}  // namespace trtstack::cuda
