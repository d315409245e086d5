// Drafts what followed an earlier occurrence of a sequence's last tokens.
#pragma once

#include <memory>

#include "executor/speculation/drafter.h"

namespace trtstack {

std::unique_ptr<Drafter> make_lookup_drafter();

}  // namespace trtstack
