#include <atomic>
#include <latch>
#include <stdexcept>
#include <thread>

#include "harness.h"
#include "reference.h"

namespace trtstack::testing {

using std::chrono::milliseconds;

TEST_CASE("a cancelled stream keeps its tokens, ends once and frees its blocks") {
  Harness harness(at_each_depth());
  Request request = request_for(prompt_of(5), 100);
  request.streaming = true;
  request.output_config = {.return_log_probs = true, .top_log_probs = 2};
  harness.at_collect(4, [&] {
    for (const RequestId id : {1, 1, 99}) harness.executor().cancel_request(id);
  });
  const auto ids = harness.enqueue_all({request, request_for(prompt_of(5, 1), 10)});
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.outcome(ids[0]).result().finish_reason == FinishReason::kCancelled);
  CHECK(harness.outcome(ids[0]).generated().size() == 4);
  CHECK(harness.outcome(ids[1]).generated().size() == 10);
}

TEST_CASE("cancelling one sequence leaves the others running") {
  Harness harness(at_each_depth());
  Request request = request_for(prompt_of(5), 10);
  request.sampling_config.num_return_sequences = 2;
  harness.at_submit(4, [&] {
    for (const std::int32_t index : {0, 0, -1, 2}) harness.executor().cancel_sequence(1, index);
  });
  const Outcome& outcome = harness.run(request);
  CHECK(outcome.sequences[0].last.finish_reason == FinishReason::kCancelled);
  CHECK(outcome.sequences[1].last.finish_reason == FinishReason::kLength);
}

TEST_CASE("cancelling a request that waits for blocks unblocks the queue") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 10}};
  Harness harness(setup);
  harness.at_submit(2, [&] { harness.executor().cancel_request(2); });
  const auto ids = harness.enqueue_all(
      {request_for({1}, 20), request_for(prompt_of(39), 1), request_for({2}, 1)});
  harness.finish();
  CHECK(harness.outcome(ids[2]).place < harness.outcome(ids[0]).place);
}

TEST_CASE("cancel_all_requests spares what is enqueued after it") {
  Harness harness(at_each_depth());
  harness.at_submit(2, [&] {
    harness.enqueue(request_for({2}, 5));
    harness.executor().cancel_all_requests();
    harness.enqueue(request_for({3}, 5));
  });
  CHECK(harness.run(request_for({1}, 50)).result().finish_reason == FinishReason::kCancelled);
  CHECK(harness.outcome(2).result().finish_reason == FinishReason::kCancelled);
  CHECK(harness.outcome(3).result().finish_reason == FinishReason::kLength);
}

TEST_CASE("a deadline ends a request that is still queued") {
  Setup setup = at_each_depth();
  setup.max_slices = 1;
  Harness harness(setup);
  Request patient = request_for({1}, 10);
  patient.allotted_time = milliseconds::max();
  Request hurried = request_for({2}, 10);
  hurried.allotted_time = milliseconds(2);
  harness.at_submit(2, [] { std::this_thread::sleep_for(milliseconds(3)); });
  const auto ids = harness.enqueue_all({patient, hurried});
  harness.finish();
  CHECK(harness.outcome(ids[0]).result().finish_reason == FinishReason::kLength);
  CHECK(harness.outcome(ids[1]).result().finish_reason == FinishReason::kTimedOut);
  CHECK(harness.outcome(ids[1]).place == 0);
}

TEST_CASE("a runner's exception fails the running requests, and the queued ones go on") {
  Setup setup = at_each_depth();
  setup.max_slices = 2;
  for (const auto at : {&Harness::at_submit, &Harness::at_collect}) {
    Harness harness(setup);
    (harness.*at)(3, [] { throw std::runtime_error("device lost"); });
    const auto ids = harness.enqueue_all(
        {request_for(prompt_of(9), 9), request_for({1}, 9), request_for(prompt_of(9), 9)});
    harness.finish();
    for (const RequestId id : {ids[0], ids[1]}) {
      CHECK(harness.outcome(id).error.value_or("").c_str() == doctest::Contains("device lost"));
      CHECK(harness.outcome(id).error_kind == ErrorKind::kFailed);
    }
    harness.check_against_solo(ids[2]);
  }
}

TEST_CASE("a step's failure is reported until a step succeeds, and a request's never") {
  Harness harness(at_each_depth());
  CHECK(harness.run(request_for({kPoisonToken}, 1)).error_kind == ErrorKind::kFailed);
  const RequestId refused = harness.enqueue(request_for({}, 1));
  harness.finish();
  CHECK(harness.outcome(refused).error_kind == ErrorKind::kRefused);
  CHECK_FALSE(harness.executor().failure());

  harness.at_submit(2, [] { throw std::runtime_error("device lost"); });
  harness.enqueue(request_for({1}, 1));
  harness.finish();
  CHECK(harness.executor().failure().value_or("").ends_with("device lost"));
  harness.run(request_for({1}, 1));
  CHECK_FALSE(harness.executor().failure());
}

TEST_CASE("waiting times out, and an id is known until its last response is taken") {
  Harness harness({});
  Executor& executor = harness.executor();
  std::latch resume(1);
  harness.at_submit(1, [&] { resume.wait(); });
  const RequestId id = executor.enqueue_request(request_for({1}, 2));
  CHECK(executor.await_responses(id, milliseconds(1)).empty());
  CHECK(executor.await_responses(milliseconds(-1)).empty());
  CHECK_THROWS_AS(executor.await_responses(id + 1), std::invalid_argument);
  resume.count_down();
  CHECK(executor.await_responses(id, milliseconds::max()).at(0).result.is_final);
  CHECK_THROWS_AS(executor.await_responses(id), std::invalid_argument);
  CHECK(executor.get_num_responses_ready(id) == 0);
}

TEST_CASE("shutdown lets accepted requests finish, refuses new ones and wakes waiters") {
  Harness harness(at_each_depth());
  Executor& executor = harness.executor();
  std::latch resume(1);
  harness.at_submit(1, [&] { resume.wait(); });
  const RequestId id = harness.enqueue(request_for({1}, 20));
  CHECK_FALSE(executor.shutdown(milliseconds(1)));
  CHECK_FALSE(executor.can_enqueue_requests());
  CHECK_THROWS_WITH(executor.enqueue_request(request_for({1}, 1)), doctest::Contains("shut down"));
  resume.count_down();
  CHECK(executor.shutdown());
  CHECK(executor.get_num_responses_ready(id) == 1);
  harness.finish();
  CHECK(harness.outcome(id).generated().size() == 20);
  CHECK(executor.await_responses().empty());
}

TEST_CASE("destroying the executor cancels its work") {
  std::atomic<bool> ran_to_the_end = false;
  {
    Setup setup = at_each_depth();
    setup.max_slices = 1;
    Harness harness(setup);
    harness.at_submit(100'000, [&] { ran_to_the_end = true; });
    Request request = request_for({1}, 100);
    request.sampling_config.num_return_sequences = 1000;
    harness.executor().enqueue_request(request);
  }
  CHECK_FALSE(ran_to_the_end);
}

TEST_CASE("many threads may use one executor") {
  Setup setup = at_each_depth();
  Harness harness(setup);
  Executor& executor = harness.executor();
  const auto client = [&](std::int32_t kind) {
    for (std::int32_t round = 1; round <= 15; ++round) {
      Request request = request_for(prompt_of(round, kind % 2), 12);
      request.streaming = true;
      const RequestId id = executor.enqueue_request(request);
      if (round % 4 == 0) executor.cancel_request(id);
      Tokens tokens;
      Result last;
      while (!last.is_final) {
        for (Response& response : executor.await_responses(id)) {
          last = std::move(response.result);
          tokens.insert(tokens.end(), last.output_token_ids.begin(), last.output_token_ids.end());
        }
        executor.get_latest_iteration_stats();
        executor.get_num_responses_ready();
      }
      Tokens expected = run_solo(request, 0, setup.pools, setup.max_seq_len).generated;
      if (last.finish_reason == FinishReason::kCancelled) expected.resize(tokens.size());
      CHECK(tokens == expected);
    }
  };
  std::vector<std::jthread> clients;
  for (std::int32_t kind = 0; kind < 6; ++kind) clients.emplace_back(client, kind);
}

}  // namespace trtstack::testing
