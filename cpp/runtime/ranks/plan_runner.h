// The runner of every target. To it, a TensorRT engine is a plan of one kernel.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/engine/file_hashes.h"
#include "runtime/ranks/adapter_pools.h"
#include "runtime/ranks/device.h"
#include "runtime/ranks/kv_sizing.h"
#include "runtime/ranks/pool_access.h"
#include "runtime/ranks/rank.h"
#include "runtime/ranks/rank_threads.h"
#include "runtime/ranks/tower_runner.h"
#include "runtime/runner.h"

namespace trtstack {

// Settles the limits, places each rank's plan on its device, and gives the KV pools what is left.
// Every rank runs every step.
class PlanRunner final : public Runner {
 public:
  // `devices` has one for each of the engine's ranks. One more is for its vision tower.
  PlanRunner(Engine engine, std::vector<std::unique_ptr<Device>> devices,
             const ExecutorConfig& config);
  ~PlanRunner() override;

  const RunnerInfo& info() const override { return info_; }
  MemoryUsage memory_usage() const override;
  BlockAccess* block_access() override { return &block_access_; }
  AdapterAccess* adapter_access() override { return &adapter_pools_; }
  void give_back(std::int32_t group, BlockId block) override;
  void submit(const Batch& batch) override;
  StepResult collect() override;
  void begin_image(const Image& image) override { tower_->begin(image); }
  std::optional<std::vector<float>> encode_image(double& turn) override;

  // For tracing, between steps. Each call is on the rank's own thread.
  void for_each_rank(const std::function<void(Rank&)>& visit) {
    threads_.run([&](int rank) { visit(*ranks_[rank]); });
  }

 private:
  PlanRunner(Engine engine, const ExecutorConfig& config);

  void begin_profiling();
  void run_in_step(const RankThreads::Job& job);
  std::vector<StepRoom> survey_ranks();
  std::vector<KvRoom> measure_ranks();

  // Each member may refer to those above it.
  Engine engine_;
  std::optional<FileWatch> watch_;  // for as long as the files are read
  StepLimits limits_;
  RankGroup group_;
  RankThreads threads_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::unique_ptr<TowerRunner> tower_;
  RunnerInfo info_;
  PoolAccess block_access_;
  AdapterPools adapter_pools_;
  std::shared_ptr<Profiler> profiler_;
  std::deque<StepProfile> profiled_steps_;  // those in flight
};

}  // namespace trtstack
