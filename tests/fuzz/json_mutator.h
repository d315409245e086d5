#pragma once

#include <cstdint>
#include <span>

namespace trtstack {

// libFuzzer's corpus fills with inputs that are refused, each for a new reason, and their mutants
// reach no kernel. Most mutations therefore start from an input that was given here.
void keep_as_parent(std::span<const std::uint8_t> input);

}  // namespace trtstack
