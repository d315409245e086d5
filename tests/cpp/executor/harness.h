// An executor on the fake runner, with ways to act at a given step and to judge what comes back.
#pragma once

#include <doctest/doctest.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "fake_model.h"
#include "fake_runner.h"
#include "trtstack/executor.h"

namespace trtstack::testing {

inline constexpr std::chrono::milliseconds kPatience{60'000};  // reached only by a hang

// The fake model again, with the target's windows.
struct DraftSetup {
  std::int32_t tokens_per_block = 4;
  std::int32_t num_blocks = 64;
  std::int32_t max_slices = 8;
  std::int32_t max_tokens = 64;
  std::int32_t max_seq_len = 128;
  std::int32_t wrong_every = 0;
  std::function<void()> on_collect = [] {};
  StatePoolInfo state_pool;
};

struct Setup {
  std::int32_t steps_in_flight = 1;
  std::int32_t tokens_per_block = 4;
  std::vector<KvPoolInfo> pools = {{.num_blocks = 64}};
  std::int32_t max_slices = 8;
  std::int32_t max_tokens = 64;
  std::int32_t max_outputs = 8;
  std::int32_t max_seq_len = 128;
  ExecutorConfig config = {.iter_stats_max_iterations = 100'000};
  std::optional<DraftSetup> draft;
  std::int32_t max_short_length = RunnerInfo().max_short_length;  // the draft model's too
  StatePoolInfo state_pool;
  std::int32_t max_rows_ahead = 0;
  std::optional<DraftHeadInfo> draft_head;
};

// Makes the enclosing test case run twice: with one step in flight, and with two.
Setup at_each_depth();

// Prompts of different kinds differ in their first token; of one kind, the shorter is a prefix.
Tokens prompt_of(std::int32_t length, std::int32_t kind = 0);
Request request_for(Tokens prompt, std::int32_t max_tokens);

// A logits processor that depends on all of each beam's tokens.
void ban_and_favour(const NextLogits& next);

// All of one sequence's responses, joined.
struct SequenceRecord {
  Tokens generated;
  std::vector<ScoredToken> scored_tokens;
  std::vector<float> generation_logits;
  std::optional<Result> first;
  Result last;
};

struct Outcome {
  Request request;
  std::vector<SequenceRecord> sequences;
  std::optional<std::string> error;
  ErrorKind error_kind = ErrorKind::kRefused;
  std::optional<std::int32_t> place;  // among final responses; reliable unless streaming
  std::vector<Result> searches;       // of a request with beams, in place of `sequences`

  const Result& result() const { return sequences.front().last; }
  const Tokens& generated() const { return sequences.front().generated; }
};

class Harness {
 public:
  explicit Harness(const Setup& setup);

  Executor& executor() { return *executor_; }
  FakeRunner& runner() { return *runner_; }

  // These may also be called from an action.
  RequestId enqueue(const Request& request) { return enqueue_all({request}).front(); }
  std::vector<RequestId> enqueue_all(const std::vector<Request>& requests);
  // Runs the action on the executor's thread, inside the submit (or collect) with this number.
  // Both count from 1.
  void at_submit(std::int32_t step, std::function<void()> action);
  void at_collect(std::int32_t step, std::function<void()> action);

  // Waits for every request to end, and checks that no block or state slot is left in use.
  void finish();
  // Runs one request, and checks it against its solo run.
  const Outcome& run(const Request& request);
  const Outcome& outcome(RequestId id) const { return outcomes_.at(id); }
  // A sequence that was cancelled or timed out must have a prefix of its solo run.
  void check_against_solo(RequestId id) const;
  void check_all_against_solo() const;

  // Of everything so far. Only after finish().
  const std::vector<Batch>& batches() const { return batches_; }
  const std::vector<IterationStats>& stats() const { return stats_; }
  std::int32_t total(std::int32_t InflightBatchingStats::* field) const;
  std::int32_t context_tokens() const { return total(&InflightBatchingStats::num_ctx_tokens); }
  std::int32_t preemptions() const { return total(&InflightBatchingStats::num_paused_requests); }

 private:
  using Actions = std::multimap<std::int32_t, std::function<void()>>;

  void run_actions(Actions& actions, std::int32_t step);
  bool all_ended();
  void record(const Response& response);

  Setup setup_;
  std::mutex mutex_;
  std::map<RequestId, Outcome> outcomes_;
  std::int32_t num_ended_ = 0;
  Actions submit_actions_;
  Actions collect_actions_;
  std::int32_t num_collected_ = 0;
  std::vector<Batch> batches_;
  std::vector<IterationStats> stats_;
  FakeRunner* runner_ = nullptr;
  std::unique_ptr<Executor> executor_;  // last, so that its thread stops first
};

}  // namespace trtstack::testing
