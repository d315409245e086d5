// A request's guide, compiled. It never changes, so any threads and requests may share it.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "executor/guided/llguidance.h"
#include "trtstack/request.h"

namespace trtstack {

struct Grammar {
  // Throws std::runtime_error with llguidance's reason.
  Grammar(const std::shared_ptr<const Llguidance>& library, const GuidedDecodingParams& params);

  Matcher start;
  std::vector<std::uint32_t> first_mask;
  bool allows_empty_output = false;
};

}  // namespace trtstack
