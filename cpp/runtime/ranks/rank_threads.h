// A thread for each rank. Rank 0 has the caller's, so one rank alone costs nothing.
#pragma once

#include <exception>
#include <functional>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/ranks/rank_group.h"
#include "support/barrier.h"
#include "support/message.h"

namespace trtstack {

class RankThreads {
 public:
  using Job = std::function<void(int rank)>;

  // The group outlives this.
  explicit RankThreads(RankGroup& group)
      : group_(group), gate_(group.size()), refusals_(group.size()) {
    try {
      for (int rank = 1; rank < group.size(); ++rank) {
        threads_.emplace_back([this, rank] {
          while (gate_.meet(rank)) {
            run_on(rank);
            std::ignore = gate_.meet(rank);
          }
        });
      }
    } catch (const std::system_error& error) {
      stop();
      throw std::runtime_error(
          message("cannot start a thread for each of ", group.size(), " ranks: ", error.what()));
    }
  }

  ~RankThreads() { stop(); }

  // Runs the job on every rank at once, and waits for them all. A rank that throws fails the group,
  // which releases those that wait for it; this then throws std::runtime_error with that rank's
  // number and cause. A std::invalid_argument is passed on as it is.
  void run(const Job& job) {
    if (threads_.empty()) return job(0);
    job_ = &job;
    std::ignore = gate_.meet(0);  // only stop() cancels it
    run_on(0);
    std::ignore = gate_.meet(0);
    if (has_thrown_) report_failure();
  }

 private:
  void run_on(int rank) noexcept {
    const auto fail = [&](const char* cause) {
      has_thrown_ = true;
      group_.fail(rank, cause);
    };
    try {
      (*job_)(rank);
    } catch (const std::invalid_argument& error) {
      refusals_[rank] = std::current_exception();
      fail(error.what());
    } catch (const std::exception& error) {
      fail(error.what());
    } catch (...) {
      fail("unknown error");
    }
  }

  void report_failure() {
    const std::string cause = group_.failure().value_or("a rank failed");
    group_.recover();
    has_thrown_ = false;
    for (const std::exception_ptr& refusal :
         std::exchange(refusals_, decltype(refusals_)(group_.size()))) {
      if (refusal) std::rethrow_exception(refusal);
    }
    throw std::runtime_error(cause);
  }

  void stop() {
    gate_.cancel();
    for (std::thread& thread : threads_) thread.join();
  }

  RankGroup& group_;
  Barrier gate_;  // met at the start and at the end of each job
  const Job* job_ = nullptr;
  std::vector<std::exception_ptr> refusals_;  // for each rank: its std::invalid_argument
  std::atomic<bool> has_thrown_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace trtstack
