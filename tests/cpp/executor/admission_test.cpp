#include <cmath>
#include <limits>

#include "harness.h"

namespace trtstack::testing {

TEST_CASE("a bad request fails alone, naming the field and the limit") {
  struct Case {
    void (*spoil)(Request&);
    const char* message;
  };
  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const std::vector<Case> cases = {
      {[](Request& r) { r.input_token_ids = {}; }, "input_token_ids is empty"},
      {[](Request& r) { r.input_token_ids = {1, 24}; }, "token id 24, but the vocabulary has 24"},
      {[](Request& r) { r.input_token_ids = {-1}; }, "(the prompt) has token id -1"},
      {[](Request& r) { r.input_token_ids.resize(128); }, "128 tokens, but max_seq_len is 128"},
      {[](Request& r) { r.max_tokens = 0; }, "max_tokens must be at least 1"},
      {[](Request& r) { r.end_ids = {99}; }, "end_ids has token id 99"},
      {[](Request& r) { r.stop_words = {{1}, {2, 99}}; }, "stop_words has token id 99"},
      {[](Request& r) { r.stop_words.emplace_back(); }, "stop_words has an empty word"},
      {[](Request& r) { r.bad_words = {{-5}}; }, "bad_words has token id -5"},
      {[](Request& r) { r.bad_words.emplace_back(); }, "bad_words has an empty word"},
      {[](Request& r) { r.logit_bias[99] = 1; }, "logit_bias has token id 99"},
      {[](Request& r) { r.logit_bias[3] = kNan; }, "logit_bias for token id 3"},
      {[](Request& r) { r.logit_bias[3] = INFINITY; }, "logit_bias for token id 3"},
      {[](Request& r) { r.priority = kNan; }, "priority must be in [0, 1]"},
      {[](Request& r) { r.allotted_time = std::chrono::milliseconds(-1); }, "allotted_time_ms"},
      {[](Request& r) { r.output_config.top_log_probs = 25; }, "between 0 and 24, but is 25"},
      {[](Request& r) { r.output_config.prompt_log_probs = -1; }, "prompt_log_probs"},
      {[](Request& r) { r.sampling_config.top_k = -1; }, "top_k must be at least 0"},
      {[](Request& r) { r.sampling_config.top_p = 0; }, "top_p must be in (0, 1]"},
      {[](Request& r) { r.sampling_config.min_p = 1.5; }, "min_p must be in [0, 1], but is 1.5"},
      {[](Request& r) { r.sampling_config.temperature = -1; }, "temperature"},
      {[](Request& r) { r.sampling_config.temperature = INFINITY; }, "temperature"},
      {[](Request& r) { r.sampling_config.min_tokens = -1; }, "min_tokens must be at least 0"},
      {[](Request& r) { r.sampling_config.repetition_penalty = 0; }, "repetition_penalty"},
      {[](Request& r) { r.sampling_config.presence_penalty = kNan; }, "presence_penalty"},
      {[](Request& r) { r.sampling_config.frequency_penalty = kNan; }, "frequency_penalty"},
      {[](Request& r) { r.sampling_config.num_return_sequences = 0; }, "num_return_sequences"},
      {[](Request& r) { r.sampling_config.num_return_sequences = 1025; }, "between 1 and 1024"},
  };
  Harness harness({});
  for (const Case& test : cases) {
    Request bad = request_for({1}, 4);
    bad.client_id = 7;
    test.spoil(bad);
    const auto ids = harness.enqueue_all({bad, request_for({1}, 4)});
    harness.finish();
    CHECK(harness.outcome(ids[0]).error.value_or("").c_str() == doctest::Contains(test.message));
    harness.check_against_solo(ids[1]);
  }
}

TEST_CASE("a bad config is refused by name") {
  const auto refuses = [](const ExecutorConfig& config, const char* field) {
    CHECK_THROWS_WITH_AS(Harness({.config = config}), doctest::Contains(field),
                         std::invalid_argument);
  };
  refuses({.max_batch_size = 0}, "max_batch_size");
  refuses({.max_num_tokens = -1}, "max_num_tokens");
  refuses({.max_seq_len = 1}, "max_seq_len");
  refuses({.max_queue_size = -1}, "max_queue_size");
  refuses({.iter_stats_max_iterations = -1}, "iter_stats_max_iterations");
  refuses({.kv_cache_config = {.max_tokens = 0}}, "max_tokens");
  refuses({.kv_cache_config = {.free_gpu_memory_fraction = 1.5F}}, "free_gpu_memory_fraction");
}

TEST_CASE("without chunking, a prompt must fit in one step") {
  Harness harness({.config = {.enable_chunked_context = false, .max_num_tokens = 16}});
  const RequestId id = harness.enqueue(request_for(prompt_of(17), 1));
  harness.run(request_for(prompt_of(16), 1));
  CHECK(harness.outcome(id).error.value_or("").c_str() ==
        doctest::Contains("17 tokens, but max_num_tokens is 16"));
}

TEST_CASE("whatever is admitted near the pool's capacity runs, with max_tokens reduced") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 5}};
  Harness harness(setup);
  REQUIRE(harness.executor().limits().max_seq_len == 20);
  for (std::int32_t length = 15; length < 20; ++length) {
    const Outcome& outcome =
        harness.run(request_for(prompt_of(length), std::numeric_limits<std::int32_t>::max()));
    CHECK(std::ssize(outcome.generated()) == 20 - length);
  }
  const RequestId too_long = harness.enqueue(request_for(prompt_of(20), 1));
  harness.finish();
  CHECK(harness.outcome(too_long).error.has_value());
}

TEST_CASE("a full queue takes nothing, and has room again once requests start") {
  Harness harness({.config = {.max_batch_size = 1, .max_queue_size = 2}});
  const Request request = request_for({1}, 3);
  CHECK_THROWS_AS(harness.enqueue_all({request, request, request}), QueueFullError);
  harness.at_submit(1, [&] {
    CHECK_NOTHROW(harness.enqueue(request));
    CHECK_THROWS_WITH_AS(harness.enqueue(request), doctest::Contains("max_queue_size is 2"),
                         QueueFullError);
  });
  harness.enqueue_all({request, request});
  harness.finish();
  harness.enqueue_all({request, request});
  harness.finish();
  CHECK(harness.batches().size() == 5 * 3);
}

TEST_CASE("the queue counts sequences, and an empty one takes any single request") {
  Harness harness({.config = {.max_batch_size = 1, .max_queue_size = 4}});
  const auto with_sequences = [](std::int32_t count) {
    Request request = request_for({1}, 2);
    request.sampling_config.num_return_sequences = count;
    return request;
  };
  CHECK_THROWS_AS(harness.enqueue_all({with_sequences(3), with_sequences(2)}), QueueFullError);
  harness.at_submit(1, [&] {
    CHECK_NOTHROW(harness.enqueue(with_sequences(3)));
    CHECK_THROWS_AS(harness.enqueue(with_sequences(2)), QueueFullError);
    CHECK_NOTHROW(harness.enqueue(with_sequences(1)));
  });
  harness.run(with_sequences(9));
  harness.run(with_sequences(9));
}

}  // namespace trtstack::testing
