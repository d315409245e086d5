// Checks of what callers pass in. Each throws std::invalid_argument naming the field and its limit.
#pragma once

#include <cstdint>

#include "runtime/runner.h"
#include "trtstack/config.h"
#include "trtstack/request.h"

namespace trtstack {

inline constexpr std::int32_t kMaxReturnSequences = 1024;

void validate_config(const ExecutorConfig& config);

// `kv_capacity` is the longest sequence that the KV cache can always start.
ExecutorLimits resolve_limits(const ExecutorConfig& config, const RunnerInfo& runner,
                              std::int32_t kv_capacity);

// Also reduces max_tokens to what max_seq_len leaves, sees to it that a guided request has end ids,
// looks up a named logits processor, and unsets an n-gram size that can ban nothing. A request that
// passes can run to its end.
void admit(Request& request, const ExecutorLimits& limits, const ExecutorConfig& config);

}  // namespace trtstack
