// A thread for each rank. Rank 0 has the caller's, so one rank alone costs nothing.
#pragma once

#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "runtime/ranks/rank_group.h"
#include "support/barrier.h"

namespace trtstack {

class RankThreads {
 public:
  using Job = std::function<void(int rank)>;

  // The group outlives this.
  explicit RankThreads(RankGroup& group);
  ~RankThreads();

  // Runs the job on every rank at once, and waits for them all. A rank that throws fails the group,
  // which releases those that wait for it; this then throws std::runtime_error with that rank's
  // number and cause. A std::invalid_argument is passed on as it is.
  void run(const Job& job);

 private:
  void run_on(int rank) noexcept;
  void report_failure();
  void stop();

  RankGroup& group_;
  Barrier gate_;  // met at the start and at the end of each job
  const Job* job_ = nullptr;
  std::vector<std::exception_ptr> refusals_;  // for each rank: its std::invalid_argument
  std::atomic<bool> has_thrown_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace trtstack
