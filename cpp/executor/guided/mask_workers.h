// Computes guided sequences' next masks side by side, off the executor's thread.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>

#include "executor/inbox.h"
#include "executor/request_table.h"
#include "executor/step.h"
#include "runtime/work_queue.h"

namespace trtstack {

class MaskWorkers {
 public:
  MaskWorkers(Inbox& inbox, RequestTable& requests);

  // Starts on the sequences that have drawn in this step, and gives them a moment to be ready for
  // the next. One that takes longer sits steps out, and wakes the loop when it is done.
  void advance(const Step& step);

 private:
  // The jobs of one step that are waited for.
  struct Round {
    std::mutex mutex;
    std::condition_variable done;
    std::int32_t unfinished = 0;

    void add(std::int32_t jobs);
  };

  void start(Sequence& sequence, std::shared_ptr<Round> round);

  Inbox& inbox_;
  RequestTable& requests_;
  WorkQueue workers_;  // last, so that they stop first
};

}  // namespace trtstack
