// Callbacks that edit a step's logits before its tokens are chosen.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace trtstack {

// One sequence's next logits, or those of a search's running beams. Valid only during the call.
struct NextLogits {
  std::uint64_t request_id = 0;
  std::optional<std::uint64_t> client_id;
  std::vector<std::span<const std::int32_t>> tokens;  // [beam]: the prompt and the output so far
  std::span<float> logits;                            // [beam, vocab], in host memory
};

// These run on the executor's thread, so every request waits for them. They come before bias,
// penalties and grammars. One that throws, or leaves NaN or +infinity, fails its request.
using LogitsPostProcessor = std::function<void(const NextLogits&)>;
// If it throws, it is called again for each entry alone, to find which requests to fail.
using LogitsPostProcessorBatched = std::function<void(std::span<const NextLogits>)>;

inline constexpr std::string_view kBatchedPostProcessorName = "batched";

// A request picks one by its logits_post_processor_name.
struct LogitsPostProcessorConfig {
  std::map<std::string, LogitsPostProcessor> processor_map;
  LogitsPostProcessorBatched processor_batched;
};

}  // namespace trtstack
