#include <string>
#include <string_view>
#include <thread>

#include "fake_grammar.h"
#include "harness.h"

namespace trtstack::testing {
namespace {

Request guided_by(std::string_view guide) {
  Request request = request_for(prompt_of(5), 12);
  request.sampling_config.min_tokens = 4;
  request.guided_decoding_params = {GuideType::kRegex, std::string(guide)};
  return request;
}

}  // namespace

TEST_CASE("a request that waits for its grammar or its mask holds up no other") {
  const Setup setup = at_each_depth();
  for (const std::string_view guide : {kSlowToCompile, kSlowToMask}) {
    Harness harness(setup);
    fake_library().gate_is_open = false;
    const auto ids = harness.enqueue_all({guided_by(guide), guided_by("a"), request_for({1}, 30)});
    while (harness.executor().get_num_responses_ready() < 2) std::this_thread::yield();
    CHECK(harness.executor().get_num_responses_ready(ids[0]) == 0);
    fake_library().open_gate();
    harness.finish();
    harness.check_all_against_solo();
  }
}

TEST_CASE("a request that waits for its grammar or its mask can be cancelled or time out") {
  const Setup setup = at_each_depth();
  for (const std::string_view guide : {kSlowToCompile, kSlowToMask}) {
    Harness harness(setup);
    fake_library().gate_is_open = false;
    Request hurried = guided_by(guide);
    hurried.allotted_time = std::chrono::milliseconds(5);
    const auto ids = harness.enqueue_all({hurried, guided_by(guide)});
    harness.executor().cancel_request(ids[1]);
    harness.finish();
    fake_library().open_gate();
    CHECK(harness.outcome(ids[0]).result().finish_reason == FinishReason::kTimedOut);
    CHECK(harness.outcome(ids[1]).result().finish_reason == FinishReason::kCancelled);
  }
}

TEST_CASE("many slow masks hold up no other request's, and stop with their own") {
  Setup setup = at_each_depth();
  setup.max_slices = setup.max_outputs = 48;
  setup.pools = {{.num_blocks = 256}};
  Harness harness(setup);
  fake_library().gate_is_open = false;
  fake_library().num_slow_masks = 0;
  Request crowd = guided_by(kSlowToMask);
  crowd.sampling_config.num_return_sequences = 40;
  crowd.streaming = true;
  const RequestId id = harness.enqueue(crowd);
  while (harness.executor().get_num_responses_ready(id) < 40) std::this_thread::yield();
  const RequestId bystander = harness.enqueue(guided_by("a"));
  while (harness.executor().get_num_responses_ready(bystander) == 0) std::this_thread::yield();

  harness.executor().cancel_request(id);
  harness.finish();
  fake_library().open_gate();
  harness.run(guided_by("a"));
  CHECK(fake_library().num_slow_masks <= 4);
}

TEST_CASE("no grammar is compiled for a request that has ended while it waited for a thread") {
  Harness harness({});
  fake_library().gate_is_open = false;
  fake_library().num_compiled = 0;
  for (std::int32_t i = 0; i < 100; ++i) {
    harness.enqueue(guided_by(std::string(kSlowToCompile) + std::to_string(i)));
  }
  harness.executor().cancel_all_requests();
  harness.finish();
  harness.enqueue_all({guided_by("a"), guided_by("b"), guided_by("a")});
  fake_library().open_gate();
  harness.finish();
  harness.check_all_against_solo();
  CHECK(fake_library().num_compiled <= 4 + 2);
}

TEST_CASE("a bad or costly guide is refused, and fails alone") {
  Harness harness(at_each_depth());
  const auto ids =
      harness.enqueue_all({guided_by(kBadGuide), guided_by(kCostlyGuide), guided_by("a")});
  harness.finish();
  CHECK(harness.outcome(ids[0]).error.value_or("").ends_with("bad syntax"));
  CHECK(harness.outcome(ids[1]).error.value_or("").ends_with("out of fuel"));
  CHECK(harness.outcome(ids[1]).error_kind == ErrorKind::kRefused);
  harness.check_against_solo(ids[2]);
}

TEST_CASE("the grammars used last are compiled once") {
  Harness harness({});
  fake_library().num_compiled = 0;
  harness.enqueue_all({guided_by("often"), guided_by("often"), guided_by("once")});
  harness.finish();
  for (std::int32_t i = 0; i < 64; ++i) {
    harness.run(guided_by("often"));
    harness.run(guided_by(std::to_string(i)));
  }
  CHECK(fake_library().num_compiled == 66);
  harness.run(guided_by("once"));
  CHECK(fake_library().num_compiled == 67);
}

}  // namespace trtstack::testing
