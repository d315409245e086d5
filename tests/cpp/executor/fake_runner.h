// A runner of the fake model. It keeps K and V in paged pools, computes a step only when it is
// collected, and throws std::logic_error for any use that batch.h or runner.h forbids.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/runner.h"
#include "runtime/slice_links.h"

namespace trtstack::testing {

// Both run on the executor's thread, and may throw as a failing device would.
struct RunnerHooks {
  std::function<void(const Batch&)> on_submit;
  std::function<void()> on_collect;
};

class FakeRunner final : public Runner, private BlockAccess {
 public:
  // With `wrong_every` above 0, it draws a wrong token at each multiple of that position.
  FakeRunner(RunnerInfo info, RunnerHooks hooks, std::int32_t wrong_every = 0);

  const RunnerInfo& info() const override { return info_; }
  MemoryUsage memory_usage() const override { return {.gpu = 1, .cpu = 2, .pinned = 3}; }
  BlockAccess* block_access() override { return this; }
  void give_back(std::int32_t group, BlockId block) override;
  void submit(const Batch& batch) override;
  StepResult collect() override;

  // Turns every slot that has been written into NaN. For use in a hook.
  void corrupt_memory();

 private:
  struct Output {
    std::vector<SampledToken> samples;
    std::vector<Alternative> alternatives;
    std::vector<float> logits;
  };

  std::string identity() const override { return "the fake model"; }
  std::int32_t num_ranks() const override { return 1; }
  std::size_t shard_bytes(std::int32_t rank, std::int32_t group) const override;
  void read(const BlockShard& shard, std::span<std::byte> destination) override;
  void write(const BlockShard& shard, std::span<const std::byte> source) override;

  std::span<std::byte> bytes_of(const BlockShard& shard);
  bool is_named_in_flight(std::size_t group, BlockId id) const;
  bool is_written_in_flight(std::size_t group, BlockId id) const;
  void drop_steps();
  void check_slices(const Batch& batch) const;
  void check_block_owners(const Batch& batch, std::size_t group) const;
  void check_state_runs(const Batch& batch) const;
  void check_sampling(const Batch& batch) const;
  std::vector<std::uint64_t> forward(const Batch& batch);
  void draw(const Batch& batch, const std::vector<std::uint64_t>& states);
  void guess(const Batch& batch);

  RunnerInfo info_;
  RunnerHooks hooks_;
  std::int32_t wrong_every_;
  std::vector<std::vector<std::uint64_t>> slots_;  // [group][block, token in block]
  // [slot]: what the model had at a token. The next must find it to agree with its K and V.
  std::vector<std::uint64_t> recurrent_;
  std::mutex mutex_;  // for the tiers' threads, which read in_flight_
  std::deque<Batch> in_flight_;
  std::vector<SampledToken> previous_samples_;
  LinkFollower links_;
  Output output_;
};

}  // namespace trtstack::testing
