// Sampling for logits that a processor has edited, which the runner no longer has.
#pragma once

#include <optional>
#include <span>

#include "runtime/batch.h"

namespace trtstack {

// Steps 2 to 5 of runtime/sampling_spec.h, for the first of the batch's samples. It overwrites the
// logits, of which none is NaN or +infinity. Unset: no token is allowed.
std::optional<TokenId> sample_on_host(std::span<float> logits, const Batch& batch);

}  // namespace trtstack
