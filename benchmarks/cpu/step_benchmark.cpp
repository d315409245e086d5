// Times single steps of a cpu engine, with no executor in the way: the tool for tuning kernels.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <iostream>
#include <limits>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>

#include "backends/cpu/cpu_device.h"
#include "runtime/runner.h"
#include "support/arithmetic.h"

namespace trtstack {
namespace {

constexpr const char* kUsage =
    "usage: cpu_step_benchmark ENGINE THREADS SEQUENCESxTOKENS+CACHED...\n"
    "  16x1+128 decodes 16 sequences of 128 tokens; 1x512+0 prefills 512 tokens\n";
constexpr std::chrono::seconds kTimePerShape{1};
constexpr std::size_t kMinRepeats = 3;

struct Shape {
  int sequences = 0;
  int tokens = 0;
  int cached = 0;
};

Shape parse_shape(const std::string& text, const RunnerInfo& info) {
  Shape shape;
  char times = 0;
  char plus = 0;
  std::istringstream stream(text);
  stream >> shape.sequences >> times >> shape.tokens >> plus >> shape.cached;
  if (!stream || !stream.eof() || times != 'x' || plus != '+' || shape.sequences < 1 ||
      shape.tokens < 1 || shape.cached < 0) {
    throw std::invalid_argument("'" + text + "' is not a shape such as 16x1+128");
  }
  if (shape.sequences > info.max_slices || shape.tokens > info.max_tokens / shape.sequences ||
      shape.cached > info.max_seq_len - shape.tokens ||
      ceil_div(shape.cached + shape.tokens, info.tokens_per_block) >
          info.kv_pools[0].num_blocks / shape.sequences) {
    throw std::invalid_argument(text + " is past the engine's limits");
  }
  return shape;
}

Batch make_batch(const Shape& shape, const RunnerInfo& info) {
  const int blocks = ceil_div(shape.cached + shape.tokens, info.tokens_per_block);
  std::vector<BlockId> table(static_cast<std::size_t>(blocks) * shape.sequences);
  std::iota(table.begin(), table.end(), 0);
  Batch batch;
  batch.block_tables.assign(info.kv_pools.size(), table);
  for (int i = 0; i < shape.sequences * shape.tokens; ++i) {
    batch.tokens.push_back(i % info.vocab_size);
  }
  for (int s = 0; s < shape.sequences; ++s) {
    batch.slices.push_back({s * shape.tokens, shape.tokens, shape.cached, s * blocks});
    batch.output_rows.push_back((s + 1) * shape.tokens - 1);
    batch.samples.push_back({.output = s});
  }
  return batch;
}

void run(Runner& runner, const Batch& batch) {
  runner.submit(batch);
  runner.collect();
}

// Untouched blocks would all be one page of zeros, which the caches would flatter.
void fill_blocks(Runner& runner, const Batch& batch) {
  const RunnerInfo& info = runner.info();
  const int tokens = std::min({info.tokens_per_block, info.max_tokens, info.max_seq_len});
  Batch filler = make_batch({1, tokens, 0}, info);
  run(runner, filler);
  filler = make_batch({1, 1, 0}, info);
  for (const BlockId block : batch.block_tables[0]) {
    for (int group = 0; block != 0 && group < std::ssize(info.kv_pools); ++group) {
      filler.block_copies.push_back({group, 0, block});
    }
    if (block == batch.block_tables[0].back() || (block + 1) % info.max_slices == 0) {
      run(runner, filler);
      filler.block_copies.clear();
    }
  }
}

void measure(Runner& runner, const std::string& name) {
  using Clock = std::chrono::steady_clock;
  const Batch batch = make_batch(parse_shape(name, runner.info()), runner.info());
  fill_blocks(runner, batch);
  std::vector<double> times;
  // With one thread, processor time still means something on a busy machine.
  std::clock_t least_ticks = std::numeric_limits<std::clock_t>::max();
  const auto end = Clock::now() + kTimePerShape;
  while (times.size() < kMinRepeats || Clock::now() < end) {
    const auto start = Clock::now();
    const std::clock_t ticks = std::clock();
    run(runner, batch);
    least_ticks = std::min(least_ticks, std::clock() - ticks);
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  std::ranges::sort(times);
  const double median = times[times.size() / 2];
  std::printf("%-14s %10.2f %10.2f %10.1f %12.2f\n", name.c_str(), times.front(), median,
              1000 * static_cast<double>(batch.tokens.size()) / median,
              1000.0 * static_cast<double>(least_ticks) / CLOCKS_PER_SEC);
}

}  // namespace
}  // namespace trtstack

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << trtstack::kUsage;
    return 2;
  }
  int threads = 0;
  std::istringstream(argv[2]) >> threads;
  const auto runner = trtstack::open_runner(argv[1], {.num_threads = threads});
  std::printf("%-14s %10s %10s %10s %12s\n", trtstack::cpu::describe().kernels.c_str(), "best ms",
              "median ms", "tokens/s", "best CPU ms");
  for (int i = 3; i < argc; ++i) trtstack::measure(*runner, argv[i]);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
