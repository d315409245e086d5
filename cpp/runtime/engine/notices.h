#pragma once

#include <string>
#include <vector>

#include "runtime/engine/engine.h"

namespace trtstack {

// What whoever runs a sound engine should know of it, a line each.
std::vector<std::string> engine_notices(const Engine& engine);

}  // namespace trtstack
