// The time that the executor's thread spends on a step, outside the runner. A GPU is kept fed as
// long as this is shorter than its step. The runner computes nothing and sleeps 2 ms a step.
// Requests stream, have 512 prompt tokens (128 of them shared) and generate 256 to 768. 10,000 stay
// queued, and the pool starts full, so that every new block evicts one.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <ctime>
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
constexpr std::int32_t kStepTokens = 8192;

// In microseconds. On a busy machine the wall clock also counts waiting for a core.
struct Times {
  double wall = 0;
  double cpu = 0;  // of this thread

  static Times now() {
    timespec used{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return {std::chrono::duration<double, std::micro>(Clock::now().time_since_epoch()).count(),
            static_cast<double>(used.tv_sec) * 1e6 + static_cast<double>(used.tv_nsec) / 1e3};
  }
};

// Returns the mean.
double print_spread(const std::vector<Times>& steps, double Times::* clock) {
  std::vector<double> times;
  std::ranges::transform(steps, std::back_inserter(times), clock);
  std::ranges::sort(times);
  const double mean = std::reduce(times.begin(), times.end()) / static_cast<double>(times.size());
  std::printf(" | %6.0f %6.0f %6.0f", times[times.size() / 2], mean,
              times[times.size() * 99 / 100]);
  return mean;
}

// Computes nothing. It waits in collect() as a device would, and times what happens in between.
class IdleRunner final : public Runner {
 public:
  explicit IdleRunner(std::int32_t running)
      : info_{.vocab_size = kVocabSize,
              .tokens_per_block = kTokensPerBlock,
              .kv_pools = {{.num_blocks = kCachedBlocks + running * kMaxSeqLen / kTokensPerBlock}},
              .max_seq_len = kMaxSeqLen,
              .max_slices = running,
              .max_tokens = kStepTokens,
              .max_outputs = running,
              .max_block_copies = running,
              .max_steps_in_flight = 2},
        samples_(running) {}

  const RunnerInfo& info() const override { return info_; }
  MemoryUsage memory_usage() const override { return {}; }
  void submit(const Batch& /*batch*/) override {}

  StepResult collect() override {
    const Times now = Times::now();
    {
      const std::lock_guard lock(mutex_);
      host_times_.push_back({now.wall - returned_at_.wall, now.cpu - returned_at_.cpu});
    }
    for (SampledToken& sample : samples_)
      sample.token = static_cast<TokenId>(random_() % kVocabSize);
    std::this_thread::sleep_for(kDeviceStep);
    returned_at_ = Times::now();
    return {.samples = samples_};
  }

  // Appends the times of the steps since the last call.
  void take_times(std::vector<Times>& times) {
    const std::lock_guard lock(mutex_);
    std::ranges::copy(std::exchange(host_times_, {}), std::back_inserter(times));
  }

 private:
  RunnerInfo info_;
  std::vector<SampledToken> samples_;
  std::minstd_rand random_;
  Times returned_at_;
  std::mutex mutex_;
  std::vector<Times> host_times_;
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

// Returns the mean wall time of a step.
double measure(std::int32_t running) {
  auto owned_runner = std::make_unique<IdleRunner>(running);
  IdleRunner& runner = *owned_runner;
  Executor executor(std::move(owned_runner), {});
  Client client(executor);

  // Fill the pool, so that each new block evicts one.
  std::int32_t unfinished =
      runner.info().kv_pools.front().num_blocks * kTokensPerBlock / (kPromptLength - kSharedLength);
  client.send(unfinished, 1, 1);
  while (unfinished > 0) unfinished -= client.receive();
  std::vector<Times> times;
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
  std::printf("%7d %7d %9lld", last.num_active_requests, last.num_queued_requests,
              static_cast<long long>(last.kv_cache_stats.free_num_blocks));
  const double mean = print_spread(times, &Times::wall);
  print_spread(times, &Times::cpu);
  std::printf(" | %9.3f\n", mean / running);
  return mean;
}

}  // namespace
}  // namespace trtstack

int main() try {
  std::puts("microseconds a step       | wall clock           | thread's CPU time    | mean wall");
  std::puts("running  queued evictable | median   mean    p99 | median   mean    p99 | a request");
  const double at_256 = trtstack::measure(256);
  trtstack::measure(1024);
  const double at_2560 = trtstack::measure(2560);
  std::printf("256 running: %.0f microseconds a step; the goal is under 200\n", at_256);
  std::printf("10 times the requests: %.1f times the time; linear is 10\n", at_2560 / at_256);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
