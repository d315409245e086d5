// The bytes that each token adds to a text, as the tokenizer's own decoder would give them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace trtstack {

// An entry for each of the model's ids. A special token's is 0xFF and its name, which is how
// llguidance wants it. An empty one is never allowed. Throws std::runtime_error.
std::vector<std::string> read_vocabulary(std::string_view tokenizer_json, std::int32_t vocab_size);

}  // namespace trtstack
