#include "executor/requests/request_table.h"

#include <algorithm>
#include <iterator>

namespace trtstack {
namespace {

RequestStats stats_of(const RequestState& request, bool scheduled) {
  RequestStats stats{.id = request.id, .scheduled = scheduled};
  for (const Sequence& sequence : request.sequences) {
    stats.num_generated_tokens = std::max(stats.num_generated_tokens, sequence.num_generated());
    stats.context_prefill_position =
        std::max(stats.context_prefill_position, sequence.kv.committed());
    stats.paused |=
        sequence.context_length > 0 && !sequence.holds_blocks() && sequence.phase != Phase::kEnded;
  }
  if (request.metrics.first_token_time) stats.context_prefill_position = request.prompt_length();

  if (request.num_unfinished == 0) {
    stats.stage = RequestStage::kGenerationComplete;
  } else if (request.metrics.first_token_time) {
    stats.stage = RequestStage::kGenerationInProgress;
  } else if (request.has_started()) {
    stats.stage = RequestStage::kContextInProgress;
  }
  return stats;
}

}  // namespace

RequestTable::RequestTable(Scheduler& scheduler, KvCache& cache, KvTiers* tiers,
                           std::int32_t vocab_size)
    : scheduler_(scheduler), cache_(cache), tiers_(tiers), vocab_size_(vocab_size) {}

RequestState& RequestTable::add(std::unique_ptr<RequestState> request) {
  const RequestId id = request->id;
  if (request->deadline) deadlines_.emplace(*request->deadline, id);
  return *live_.emplace_hint(live_.end(), id, std::move(request))->second;
}

void RequestTable::queue(RequestState& request) {
  for (Sequence& sequence : request.sequences) {
    if (sequence.phase != Phase::kEnded) scheduler_.add(sequence);
  }
}

RequestState* RequestTable::find(RequestId id) {
  const auto found = live_.find(id);
  return found == live_.end() ? nullptr : found->second.get();
}

void RequestTable::report(Sequence& sequence, FinishReason reason) {
  RequestState& request = *sequence.request;
  if (reason != FinishReason::kNotFinished) {
    for (Sequence& ended : request.beams ? std::span(request.sequences) : std::span(&sequence, 1)) {
      end(ended, KvFate::kKeep);
      --request.num_unfinished;
    }
  } else if (!request.spec.streaming) {
    return;
  }
  outbox_.push_back(next_update(sequence, reason, vocab_size_));
  if (request.num_unfinished > 0) return;
  const bool was_cut_off = reason == FinishReason::kCancelled || reason == FinishReason::kTimedOut;
  if (tiers_ != nullptr && request.spec.kv_transfer == KvTransfer::kSend && !was_cut_off) {
    held_.emplace_back(tiers_->flush(), std::move(outbox_.back()));
    outbox_.pop_back();
  }
  retire(request);
}

void RequestTable::release_stored() {
  for (; !held_.empty() && tiers_->has_flushed(held_.front().first); held_.pop_front()) {
    outbox_.push_back(std::move(held_.front().second));
  }
}

void RequestTable::cancel(RequestId id, std::optional<std::int32_t> sequence_index) {
  RequestState* request = find(id);
  if (request == nullptr) return;
  if (!sequence_index) {
    end_all_sequences(*request, FinishReason::kCancelled);
  } else if (*sequence_index >= 0 && *sequence_index < std::ssize(request->sequences)) {
    Sequence& sequence = request->sequences[*sequence_index];
    if (sequence.phase != Phase::kEnded) report(sequence, FinishReason::kCancelled);
  }
}

void RequestTable::cancel_all() {
  while (!live_.empty()) end_all_sequences(*live_.begin()->second, FinishReason::kCancelled);
}

void RequestTable::end_overdue(Clock::time_point now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    end_all_sequences(*live_.at(deadlines_.begin()->second), FinishReason::kTimedOut);
  }
}

std::optional<Clock::time_point> RequestTable::next_deadline() const {
  if (deadlines_.empty()) return {};
  return deadlines_.begin()->first;
}

void RequestTable::end(Sequence& sequence, KvFate fate) {
  scheduler_.remove(sequence, fate);
  sequence.guide.reset();  // its mask, if still queued, is never computed
}

void RequestTable::end_all_sequences(RequestState& request, FinishReason reason) {
  for (Sequence& sequence : request.sequences) {
    if (sequence.phase != Phase::kEnded) report(sequence, reason);
  }
}

void RequestTable::fail(RequestState& request, RequestError error, KvFate fate) {
  for (Sequence& sequence : request.sequences) end(sequence, fate);
  request.num_unfinished = 0;
  outbox_.push_back(error_update(request.id, request.spec.client_id, std::move(error)));
  retire(request);
}

void RequestTable::fail_running(const std::string& message) {
  for (auto next = live_.begin(); next != live_.end();) {
    RequestState& request = *(next++)->second;
    if (std::ranges::any_of(request.sequences, &Sequence::holds_blocks)) {
      fail(request, {ErrorKind::kFailed, message}, KvFate::kDiscard);
    }
  }
}

void RequestTable::retire(RequestState& request) {
  if (request.deadline) deadlines_.erase({*request.deadline, request.id});
  if (request.owns_scope) {
    for (const bool is_long : {false, true}) cache_.forget_scope(*request.scope_of(is_long));
  }
  if (!request.has_started()) never_started_.add(request);
  ++num_ended_;
  just_ended_.push_back(std::move(live_.extract(request.id).mapped()));
}

void RequestTable::free_ended(StepId last_submitted, StepId last_collected) {
  scheduler_.forget_ended();
  for (auto& request : just_ended_) ended_.emplace_back(last_submitted, std::move(request));
  just_ended_.clear();
  while (!ended_.empty() && ended_.front().first <= last_collected) ended_.pop_front();
}

std::vector<RequestStats> RequestTable::request_stats(
    const std::vector<StepSlice>& scheduled) const {
  std::set<const RequestState*> in_step;
  for (const StepSlice& slice : scheduled) in_step.insert(slice.sequence->request);
  std::vector<RequestStats> stats;
  stats.reserve(just_ended_.size() + live_.size());
  const auto add_stats = [&](const RequestState& request) {
    stats.push_back(stats_of(request, in_step.contains(&request)));
  };
  for (const auto& request : just_ended_) add_stats(*request);
  for (const auto& [id, request] : live_) add_stats(*request);
  return stats;
}

}  // namespace trtstack
