// Times every operation of every step. `trtstack bench --profile` is built on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace trtstack {

// The most that one rank's processor does in a second. A multiply-add is two operations.
struct Ceilings {
  double bytes_read = 0;
  double float_operations = 0;      // float32 on the CPU; 16 bits on a GPU's tensor cores
  double eight_bit_operations = 0;  // int8 on the CPU; FP8 on a GPU
};

// Nanoseconds on the steady clock: when a step began, when each of the plan's operations did, when
// gathering the logits did, when sampling did, and when the step ended. A draft head counts as
// one part, after sampling.
using StepTimes = std::vector<std::int64_t>;

struct StepProfile {
  // For each sequence: the tokens already in the cache, and the tokens computed.
  std::vector<std::pair<std::int32_t, std::int32_t>> slices;
  std::int32_t num_outputs = 0;  // tokens with logits
  std::int32_t num_samples = 0;
  std::vector<StepTimes> times;  // for each rank
};

// Serves one executor, through ExecutorConfig::profiler. Any thread may call it.
class Profiler {
 public:
  struct Recording {
    std::vector<StepProfile> steps;
    std::size_t num_dropped = 0;  // later steps, for which there was no room
  };

  static constexpr std::size_t kDefaultBytes = std::size_t{8} << 20U;

  explicit Profiler(std::size_t max_bytes = kDefaultBytes) : max_bytes_(max_bytes) {}

  // For each rank. They are measured while the executor opens.
  std::vector<Ceilings> ceilings() const;
  // Takes the steps since the previous call.
  Recording take();

  // For the runner.
  void set_ceilings(std::vector<Ceilings> ceilings);
  void record(StepProfile step);

 private:
  const std::size_t max_bytes_;
  mutable std::mutex mutex_;
  std::vector<Ceilings> ceilings_;
  Recording recording_;
  std::size_t offered_bytes_ = 0;
};

}  // namespace trtstack
