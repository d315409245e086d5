#pragma once

#include <cstddef>
#include <span>

#include "runtime/engine/plan.h"

namespace trtstack {

// Parses a stored plan and checks it against a data section of `data_size` bytes.
// Throws std::runtime_error naming the operation and the field.
Plan read_plan(std::span<const std::byte> json, std::size_t data_size);

}  // namespace trtstack
