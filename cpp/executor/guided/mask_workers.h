// Computes guided sequences' next masks side by side, off the executor's thread.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "executor/channels/inbox.h"
#include "executor/requests/request_table.h"
#include "executor/steps/planned_step.h"
#include "support/work_queue.h"

namespace trtstack {

// Requests take turns. One of them gets at most a quarter of the threads, and masks that were slow
// last time at most half, so that there is a thread for a quick one.
class MaskWorkers {
 public:
  MaskWorkers(Inbox& inbox, RequestTable& requests);

  // Starts on the sequences that have drawn in this step, and gives them a moment to be ready for
  // the next. One that takes longer sits steps out, and wakes the loop when it is done.
  void advance(const PlannedStep& step);

 private:
  // The jobs of one step that are waited for.
  struct Round {
    std::mutex mutex;
    std::condition_variable done;
    std::int32_t unfinished = 0;

    void add(std::int32_t jobs);
  };

  struct MaskJob {
    std::weak_ptr<Guide> guide;  // expires when its sequence ends
    std::int32_t sequence_index = 0;
    std::shared_ptr<Round> round;  // null for a slow one

    bool is_slow() const { return round == nullptr; }
  };

  // One request's jobs. It exists while any is unfinished.
  struct Lane {
    RequestId id = 0;
    std::deque<MaskJob> waiting;
    std::size_t num_running = 0;
  };
  using Lanes = std::list<Lane>;

  void start(Sequence& sequence, std::shared_ptr<Round> round);
  bool may_run(const Lane& lane) const;
  void work();
  void run(RequestId id, const MaskJob& job);

  Inbox& inbox_;
  RequestTable& requests_;
  const std::size_t num_threads_;

  std::mutex mutex_;  // guards the next three
  Lanes lanes_;       // the one served last comes last
  std::unordered_map<RequestId, Lanes::iterator> lane_of_;
  std::size_t num_slow_running_ = 0;
  WorkQueue workers_;  // last, so that they stop first
};

}  // namespace trtstack
