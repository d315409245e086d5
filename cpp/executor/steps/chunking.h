// How the tokens that decoding leaves in a step are divided among contexts.
#pragma once

#include <cstdint>
#include <span>

#include "trtstack/config.h"

namespace trtstack {

// `sizes` holds what each context still needs, most urgent first, and is cut to fit `budget`.
void cut_into_chunks(std::span<std::int32_t> sizes, std::int32_t budget,
                     ContextChunkingPolicy policy);

// The same without chunking: a context that does not fit waits, and so do those behind it. Only
// one that no step could hold, as after a preemption, is cut.
void keep_whole_contexts(std::span<std::int32_t> sizes, std::int32_t budget,
                         std::int32_t max_num_tokens);

}  // namespace trtstack
