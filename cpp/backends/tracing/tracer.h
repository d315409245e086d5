// Runs steps that the caller composes, and shows what an executor keeps to itself: hidden states,
// on which a draft head is trained, and the head's own logits.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/runner.h"

namespace trtstack {

class PlanRunner;

struct TracedSlice {
  std::int32_t slot = 0;  // below the batch limit; a sequence keeps it, and with it its KV
  std::int32_t start_position = 0;
  Tokens tokens;
};

struct TracedStep {
  Tokens drawn;                            // one after each slice
  std::vector<std::vector<float>> values;  // [watched operation][rows * width]
};

class Tracer {
 public:
  // Watches the last output of each named operation, which takes a cpu engine of one rank.
  Tracer(const std::filesystem::path& engine_dir, const ExecutorConfig& config,
         const std::vector<std::string>& operations);
  ~Tracer();

  TracedStep step(const std::vector<TracedSlice>& slices, float temperature, std::uint64_t seed);
  // The greedy draw after a prompt and the draft head's `depth` guesses from there, with its logits
  // for the last of those.
  std::pair<Tokens, std::vector<float>> guess(const Tokens& prompt, std::int32_t depth);

 private:
  Batch make_batch(const std::vector<TracedSlice>& slices, const SampleSpec& sampling) const;

  std::unique_ptr<PlanRunner> runner_;
  Batch batch_;
  TracedStep step_;
};

}  // namespace trtstack
