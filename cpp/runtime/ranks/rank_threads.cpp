#include "runtime/ranks/rank_threads.h"

#include <stdexcept>
#include <system_error>
#include <tuple>
#include <utility>

#include "support/message.h"

namespace trtstack {

RankThreads::RankThreads(RankGroup& group)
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

RankThreads::~RankThreads() { stop(); }

void RankThreads::stop() {
  gate_.cancel();
  for (std::thread& thread : threads_) thread.join();
}

void RankThreads::run(const Job& job) {
  if (threads_.empty()) return job(0);
  job_ = &job;
  std::ignore = gate_.meet(0);  // only stop() cancels it
  run_on(0);
  std::ignore = gate_.meet(0);
  if (has_thrown_) report_failure();
}

void RankThreads::run_on(int rank) noexcept {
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

void RankThreads::report_failure() {
  const std::string cause = group_.failure().value_or("a rank failed");
  group_.recover();
  has_thrown_ = false;
  for (const std::exception_ptr& refusal :
       std::exchange(refusals_, decltype(refusals_)(group_.size()))) {
    if (refusal) std::rethrow_exception(refusal);
  }
  throw std::runtime_error(cause);
}

}  // namespace trtstack
