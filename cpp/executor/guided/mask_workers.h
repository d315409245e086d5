// Computes guided sequences' next masks side by side, off the executor's thread.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>

#include "executor/channels/inbox.h"
#include "executor/guided/guide.h"
#include "executor/requests/request_table.h"
#include "executor/steps/planned_step.h"
#include "support/work_queue.h"

namespace trtstack {

// Requests take turns. One of them gets at most a quarter of the threads, and masks that were slow
// last time at most half, so that there is a thread for a quick one.
class MaskWorkers {
 public:
  MaskWorkers(Inbox& inbox, RequestTable& requests)
      : inbox_(inbox),
        requests_(requests),
        num_threads_(std::clamp(std::thread::hardware_concurrency(), 4U, 16U)),
        workers_(num_threads_, kLlguidanceStackBytes) {}

  // Starts on the sequences that have drawn in this step, and gives them a moment to be ready for
  // the next. One that takes longer sits steps out, and wakes the loop when it is done.
  void advance(const PlannedStep& step) {
    if (step.num_guided_draws == 0) return;
    const Clock::duration patience = std::max(kLeastPatience, step.duration / 4);
    const auto round = std::make_shared<Round>();
    workers_.start();  // first, since it may throw
    for (const StepSlice& slice : step.slices) {
      Sequence& sequence = *slice.sequence;
      if (sequence.guide == nullptr || !slice.draws) continue;
      start(sequence, sequence.guide->mask_time() < patience ? round : nullptr);
    }
    std::unique_lock lock(round->mutex);
    round->done.wait_until(lock, Clock::now() + patience, [&] { return round->unfinished == 0; });
  }

 private:
  // The loop waits for masks for a quarter of a step's time, or this if it is more.
  static constexpr Clock::duration kLeastPatience = std::chrono::milliseconds(1);

  // The jobs of one step that are waited for.
  struct Round {
    std::mutex mutex;
    std::condition_variable done;
    std::int32_t unfinished = 0;

    void add(std::int32_t jobs) {
      const std::lock_guard lock(mutex);
      unfinished += jobs;
      if (unfinished == 0) done.notify_one();
    }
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

  void start(Sequence& sequence, std::shared_ptr<Round> round) {
    sequence.guide->hand_over(TokenSpan(sequence.tokens).last(sequence.num_generated()));
    if (round != nullptr) round->add(1);
    const RequestId id = sequence.request->id;
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = lane_of_.try_emplace(id);
    if (is_new) entry->second = lanes_.insert(lanes_.end(), {.id = id});
    Lane& lane = *entry->second;
    lane.waiting.push_back({sequence.guide, sequence.index, std::move(round)});
    if (lane.waiting.size() == 1) workers_.post([this] { work(); });
  }

  bool may_run(const Lane& lane) const {
    return !lane.waiting.empty() && lane.num_running < num_threads_ / 4 &&
           !(lane.waiting.front().is_slow() && num_slow_running_ >= num_threads_ / 2);
  }

  // On a worker, until every job that is left must wait for one that another is running.
  void work() {
    const auto next_lane = [this] {
      return std::ranges::find_if(lanes_, [this](const Lane& lane) { return may_run(lane); });
    };
    std::unique_lock lock(mutex_);
    for (auto lane = next_lane(); lane != lanes_.end(); lane = next_lane()) {
      const MaskJob job = std::move(lane->waiting.front());
      lane->waiting.pop_front();
      ++lane->num_running;
      if (job.is_slow()) ++num_slow_running_;
      if (next_lane() != lanes_.end()) workers_.post([this] { work(); });
      lock.unlock();
      run(lane->id, job);
      lock.lock();
      if (job.is_slow()) --num_slow_running_;
      if (--lane->num_running == 0 && lane->waiting.empty()) {
        lane_of_.erase(lane->id);
        lanes_.erase(lane);
      } else {
        lanes_.splice(lanes_.end(), lanes_, lane);
      }
    }
  }

  void run(RequestId id, const MaskJob& job) {
    try {
      if (const std::shared_ptr<Guide> guide = job.guide.lock()) {
        guide->advance();
        inbox_.wake();
      }
    } catch (const std::exception& error) {
      inbox_.post(Task([this, id, index = job.sequence_index, cause = std::string(error.what())] {
        RequestState* request = requests_.find(id);
        if (request == nullptr || request->sequences[index].phase == Phase::kEnded) return;
        requests_.fail(*request,
                       {ErrorKind::kRefused,
                        "the guide of guided_decoding_params cannot be followed further: " + cause},
                       KvFate::kKeep);
      }));
    }
    if (job.round != nullptr) job.round->add(-1);
  }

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
