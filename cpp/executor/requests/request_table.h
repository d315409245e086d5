// Owns the accepted requests, and sees to it that each ends exactly once.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "executor/channels/update.h"
#include "executor/requests/responses.h"
#include "executor/requests/sequence.h"
#include "executor/steps/scheduler.h"
#include "trtstack/response.h"
#include "trtstack/stats.h"

namespace trtstack {

class RequestTable {
 public:
  // `tiers` may be null.
  RequestTable(Scheduler& scheduler, KvCache& cache, KvTiers* tiers, std::int32_t vocab_size);

  // The request can be cancelled or time out from now on, and can start once it is queued.
  RequestState& add(std::unique_ptr<RequestState> request);
  void queue(RequestState& request);
  RequestState* find(RequestId id);  // null once it has ended

  // Responds if the sequence streams or, with a reason other than kNotFinished, has ended. A
  // beam stands for its whole search.
  void report(Sequence& sequence, FinishReason reason);
  void cancel(RequestId id, std::optional<std::int32_t> sequence_index);
  void cancel_all();
  void end_overdue(Clock::time_point now);
  std::optional<Clock::time_point> next_deadline() const;
  void fail(RequestState& request, RequestError error, KvFate fate);
  // Fails every request that holds blocks.
  void fail_running(const std::string& message);

  // An ended request lives on until the steps that were submitted by then have been collected.
  void free_ended(StepId last_submitted, StepId last_collected);

  // Responses that are yet to be delivered.
  std::vector<Update>& outbox() { return outbox_; }
  // The last response of a KvTransfer::kSend request reaches the outbox once its KV is stored.
  void release_stored();
  bool awaits_store() const { return !held_.empty(); }

  std::int32_t num_live() const { return static_cast<std::int32_t>(live_.size()); }
  std::int64_t num_ended() const { return num_ended_; }  // in all
  // Of the requests that have started, or ended without starting, in all.
  std::int64_t num_dequeued_sequences() const {
    return scheduler_.started().sequences + never_started_.sequences;
  }
  std::int32_t num_queued() const {
    const std::int64_t dequeued = scheduler_.started().requests + never_started_.requests;
    return static_cast<std::int32_t>(num_live() + num_ended_ - dequeued);
  }
  // Of the live requests, and of those that have ended since free_ended().
  std::vector<RequestStats> request_stats(const std::vector<StepSlice>& scheduled) const;

 private:
  void end(Sequence& sequence, KvFate fate);
  void end_all_sequences(RequestState& request, FinishReason reason);
  void retire(RequestState& request);

  Scheduler& scheduler_;
  KvCache& cache_;
  KvTiers* tiers_;
  std::int32_t vocab_size_;

  std::map<RequestId, std::unique_ptr<RequestState>> live_;
  std::set<std::pair<Clock::time_point, RequestId>> deadlines_;
  std::vector<std::unique_ptr<RequestState>> just_ended_;
  std::deque<std::pair<StepId, std::unique_ptr<RequestState>>> ended_;
  std::vector<Update> outbox_;
  std::deque<std::pair<FlushTicket, Update>> held_;
  std::int64_t num_ended_ = 0;
  RequestCount never_started_;
};

}  // namespace trtstack
