// The time that the executor's thread spends on a step, outside the runner. A GPU is kept fed as
// long as this is shorter than its step. docs/scheduling.md describes the workload.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <iterator>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/runner.h"
#include "trtstack/executor.h"

namespace trtstack {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int32_t kVocabSize = 128'256;
constexpr std::int32_t kTokensPerBlock = 32;
constexpr std::int32_t kMaxSeqLen = 1280;
constexpr std::int32_t kPromptLength = 512;
constexpr std::int32_t kSharedLength = 128;
constexpr std::int32_t kQueued = 10'000;
constexpr std::int32_t kCachedBlocks = 100'000;
constexpr std::size_t kWarmUpSteps = 1000;
constexpr std::size_t kTimedSteps = 2000;
constexpr std::chrono::milliseconds kDeviceStep{2};

// Computes nothing. It waits in collect() as a device would, and times what happens in between.
class IdleRunner final : public Runner {
 public:
  explicit IdleRunner(std::int32_t running)
      : info_{.vocab_size = kVocabSize,
              .tokens_per_block = kTokensPerBlock,
              .kv_pools = {{.num_blocks = kCachedBlocks + running * kMaxSeqLen / kTokensPerBlock}},
              .max_seq_len = kMaxSeqLen,
              .max_slices = running,
              .max_tokens = 8192,
              .max_outputs = running,
              .max_block_copies = running,
              .max_steps_in_flight = 2},
        samples_(running) {}

  const RunnerInfo& info() const override { return info_; }
  MemoryUsage memory_usage() const override { return {}; }
  void submit(const Batch& /*batch*/) override {}

  StepResult collect() override {
    const std::chrono::duration<double, std::micro> host_time = Clock::now() - returned_at_;
    {
      const std::lock_guard lock(mutex_);
      host_microseconds_.push_back(host_time.count());
    }
    for (SampledToken& sample : samples_)
      sample.token = static_cast<TokenId>(random_() % kVocabSize);
    std::this_thread::sleep_for(kDeviceStep);
    returned_at_ = Clock::now();
    return {.samples = samples_};
  }

  // Appends the times of the steps since the last call.
  void take_times(std::vector<double>& times) {
    const std::lock_guard lock(mutex_);
    std::ranges::copy(std::exchange(host_microseconds_, {}), std::back_inserter(times));
  }

 private:
  RunnerInfo info_;
  std::vector<SampledToken> samples_;
  std::minstd_rand random_;
  Clock::time_point returned_at_;
  std::mutex mutex_;
  std::vector<double> host_microseconds_;
};

class Client {
 public:
  explicit Client(Executor& executor) : executor_(executor) {}

  void send(std::int32_t count, std::int32_t fewest_tokens, std::int32_t most_tokens) {
    std::vector<Request> requests(count);
    for (Request& request : requests) {
      request.input_token_ids.resize(kSharedLength);
      std::generate_n(std::back_inserter(request.input_token_ids), kPromptLength - kSharedLength,
                      [this] { return static_cast<TokenId>(random_() % kVocabSize); });
      request.max_tokens = std::uniform_int_distribution(fewest_tokens, most_tokens)(random_);
      request.streaming = true;
      request.sampling_config = {.top_p = 0.9F, .seed = random_()};
      request.end_ids = {kVocabSize - 1};
    }
    executor_.enqueue_requests(std::move(requests));
  }

  // Returns how many requests ended.
  std::int32_t receive() {
    std::int32_t ended = 0;
    for (const Response& response : executor_.await_responses()) {
      if (response.error) throw std::runtime_error(*response.error);
      if (response.result.is_final) ++ended;
    }
    return ended;
  }

 private:
  Executor& executor_;
  std::mt19937 random_;
};

void measure(std::int32_t running) {
  auto owned_runner = std::make_unique<IdleRunner>(running);
  IdleRunner& runner = *owned_runner;
  Executor executor(std::move(owned_runner), {});
  Client client(executor);

  // Fill the pool, so that each new block evicts one.
  std::int32_t unfinished =
      runner.info().kv_pools.front().num_blocks * kTokensPerBlock / (kPromptLength - kSharedLength);
  client.send(unfinished, 1, 1);
  while (unfinished > 0) unfinished -= client.receive();
  std::vector<double> times;
  runner.take_times(times);
  times.clear();

  client.send(running + kQueued, 256, kMaxSeqLen - kPromptLength);
  while (times.size() < kWarmUpSteps + kTimedSteps) {
    if (const std::int32_t ended = client.receive(); ended > 0) {
      client.send(ended, 256, kMaxSeqLen - kPromptLength);
    }
    runner.take_times(times);
  }
  const IterationStats last = executor.get_latest_iteration_stats().back();

  times.erase(times.begin(), times.begin() + kWarmUpSteps);
  std::ranges::sort(times);
  std::printf("%7d %7d %9lld %9.0f %7.0f %7.0f\n", last.num_active_requests,
              last.num_queued_requests, static_cast<long long>(last.kv_cache_stats.free_num_blocks),
              times[times.size() / 2],
              std::reduce(times.begin(), times.end()) / static_cast<double>(times.size()),
              times[times.size() * 99 / 100]);
}

}  // namespace
}  // namespace trtstack

int main() try {
  std::puts("running  queued evictable median_us mean_us  p99_us");
  for (const std::int32_t running : {256, 1024, 2560}) trtstack::measure(running);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
