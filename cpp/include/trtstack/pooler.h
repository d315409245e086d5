// Runs an engine that embeds or scores: it gives one row of numbers for each whole text.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "trtstack/config.h"
#include "trtstack/request.h"

namespace trtstack {

class Runner;

struct PooledText {
  Tokens tokens;
  std::int32_t pooled = 0;  // the position that is taken, or where a mean or a maximum starts
  std::optional<std::int32_t> second_text;  // where a pair's starts, if token types are to say
};

// One thread at a time may call run(). Of the config, only the limits, the threads and the size of
// the KV cache count.
class Pooler {
 public:
  // Throws std::invalid_argument for a bad config or an engine that generates, and
  // std::runtime_error for an unusable one.
  explicit Pooler(const std::filesystem::path& engine_dir, const ExecutorConfig& config = {});
  explicit Pooler(std::unique_ptr<Runner> runner);
  Pooler(const Pooler&) = delete;
  Pooler& operator=(const Pooler&) = delete;
  ~Pooler();

  const ExecutorLimits& limits() const { return limits_; }  // a text may fill max_seq_len
  std::int32_t width() const;

  // Returns [texts, width]. The texts are packed into steps with no padding, and a row's bits do
  // not depend on the others. Throws std::invalid_argument for a bad text, before it runs any.
  std::vector<float> run(std::span<const PooledText> texts);

  // From any thread: how many steps have ended.
  std::int64_t num_steps() const { return num_steps_; }
  // From any thread: run() now throws std::runtime_error in place of its next step.
  void stop() { stopped_ = true; }

 private:
  std::unique_ptr<Runner> runner_;
  ExecutorLimits limits_;
  std::atomic<bool> stopped_ = false;
  std::atomic<std::int64_t> num_steps_ = 0;
};

}  // namespace trtstack
