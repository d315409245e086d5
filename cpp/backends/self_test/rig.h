// Runs a case on one kind of device, step by step.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backends/self_test/random_plan.h"
#include "runtime/ranks/device.h"
#include "runtime/ranks/rank_threads.h"

namespace trtstack::self_test {

using OpenRank = std::function<std::unique_ptr<Device>(int rank, int world_size)>;

struct Output {
  Value value;
  Bytes bytes;  // [rows, value.width]

  std::size_t row_bytes() const { return bytes_of(value.dtype, value.width); }
  std::size_t num_rows() const { return bytes.size() / row_bytes(); }
  std::span<const std::byte> row(std::size_t index) const {
    return std::span(bytes).subspan(index * row_bytes(), row_bytes());
  }
};

struct Results {
  std::vector<Output> outputs;  // of each rank in turn
  std::vector<SampledToken> samples;
  std::vector<Alternative> alternatives;
};

class Rig {
 public:
  Rig(const Case& test, Side side, const StepLimits& limits, std::int32_t num_blocks,
      const OpenRank& open);
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  // The inputs and the logits come from `seed`. Input rows repeat after `period`.
  Results run(const Batch& batch, std::uint64_t seed, std::size_t period);

 private:
  struct Rank;

  void load(int rank, std::int32_t num_blocks);
  void close();
  void write_inputs(int rank, const Batch& batch, std::uint64_t seed, std::size_t period);

  const Case& test_;
  StepLimits limits_;
  std::vector<Plan> plans_;
  RankGroup group_;
  RankThreads threads_;
  std::vector<std::unique_ptr<Rank>> ranks_;
};

}  // namespace trtstack::self_test
