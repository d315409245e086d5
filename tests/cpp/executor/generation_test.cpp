#include <algorithm>
#include <cmath>

#include "harness.h"

namespace trtstack::testing {
namespace {

Request favouring(TokenId token, std::int32_t max_tokens) {
  Request request = request_for(prompt_of(5), max_tokens);
  request.logit_bias = {{token, 100}};
  return request;
}

}  // namespace

TEST_CASE("no step runs past max_tokens") {
  const Setup setup = at_each_depth();
  Harness harness(setup);
  CHECK(harness.run(request_for(prompt_of(5), 7)).generated().size() == 7);
  CHECK(harness.batches().size() == 7);
  CHECK(std::ssize(harness.batches().back().forwarded_tokens) == setup.steps_in_flight - 1);
}

TEST_CASE("the end token is left out, a stop word stays, and min_tokens holds back both") {
  Harness harness(at_each_depth());
  Request ending = favouring(3, 10);
  ending.end_ids = {9, 3};
  const Outcome& at_once = harness.run(ending);
  CHECK(at_once.generated().empty());
  CHECK(at_once.result().end_token == 3);
  ending.sampling_config.min_tokens = 4;
  ending.end_ids = {3};
  CHECK(harness.run(ending).generated().size() == 3);

  Request stopping = favouring(3, 10);
  stopping.input_token_ids.push_back(3);  // a stop word does not begin in the prompt
  stopping.stop_words = {{3, 3}};
  CHECK(harness.run(stopping).generated() == Tokens{3, 3});
  stopping.sampling_config.min_tokens = 4;
  CHECK(harness.run(stopping).generated() == Tokens{3, 3, 3, 3});
}

TEST_CASE("a sequence that waits for its last token, to ban a phrase, holds up no other") {
  Harness harness({.steps_in_flight = 2});
  Request careful = favouring(3, 6);
  careful.bad_words = {{3, 3}};
  const auto ids = harness.enqueue_all({careful, request_for(prompt_of(5, 1), 20)});
  harness.finish();
  harness.check_all_against_solo();
  const Tokens& tokens = harness.outcome(ids[0]).generated();
  CHECK(std::ranges::count(tokens, 3) == 3);
  CHECK(std::ranges::adjacent_find(tokens) == tokens.end());
  CHECK(harness.batches().size() == 20);
}

TEST_CASE("each penalty counts every token so far, a forwarded one too") {
  Harness harness(at_each_depth());
  for (const SamplingConfig& config :
       {SamplingConfig{.presence_penalty = 50}, SamplingConfig{.frequency_penalty = 50}}) {
    Request request = request_for(prompt_of(5), 20);
    request.sampling_config = config;
    Tokens tokens = harness.run(request).generated();
    std::ranges::sort(tokens);
    CHECK(std::ranges::adjacent_find(tokens) == tokens.end());
  }
  Request request = favouring(0, 1);  // the prompt starts with 0
  request.sampling_config.repetition_penalty = 1e6;
  CHECK(harness.run(request).generated() != Tokens{0});
}

TEST_CASE("sampling options reach the runner, and a lone temperature of 1 is greedy") {
  Harness harness({});
  Request request = request_for({1}, 1);
  for (const auto& [given, used] : {std::pair(1.0F, 0.0F), std::pair(0.7F, 0.7F)}) {
    request.sampling_config = {.temperature = given};
    harness.run(request);
    CHECK(harness.batches().back().samples.front().temperature == used);
  }

  request.sampling_config = {.top_p = 0.9F, .min_p = 0.1F, .temperature = 0.7F, .seed = 5};
  harness.run(request);
  const SampleSpec& spec = harness.batches().back().samples.front();
  CHECK(std::tuple(spec.top_k, spec.top_p, spec.min_p, spec.temperature, spec.seed) ==
        std::tuple(0, 0.9F, 0.1F, 0.7F, 5U));
}

TEST_CASE("prompt scores and context logits are whole though the prompt is cached") {
  Harness harness(at_each_depth());
  Request request = request_for(prompt_of(50), 3);
  harness.run(request);
  request.output_config = {.return_context_logits = true, .prompt_log_probs = 2};
  request.sampling_config = {.top_k = 0, .num_return_sequences = 3};
  for (const SequenceRecord& sequence : harness.run(request).sequences) {
    CHECK(sequence.last.scored_prompt->size() == 49);
    CHECK(sequence.last.context_logits->values.size() == 50 * kVocabSize);
  }
  CHECK(harness.context_tokens() == 50 + 50 + 2);
}

TEST_CASE("NaN logits or no allowed token fail that request alone") {
  Harness harness(at_each_depth());
  Request poisoned = request_for(prompt_of(9), 5);
  poisoned.input_token_ids[8] = kPoisonToken;
  Request cornered = request_for(prompt_of(3, 1), 5);
  for (TokenId token = 0; token < kVocabSize; ++token) cornered.logit_bias[token] = -INFINITY;
  const auto ids = harness.enqueue_all({poisoned, cornered, request_for(prompt_of(10), 20)});
  harness.finish();
  CHECK(harness.outcome(ids[0]).error.value_or("").c_str() == doctest::Contains("NaN"));
  CHECK(harness.outcome(ids[1]).error.value_or("").c_str() == doctest::Contains("allow no token"));
  harness.check_all_against_solo();
}

TEST_CASE("the KV of a sequence that met NaN is not served again") {
  Harness harness(at_each_depth());
  harness.at_collect(4, [&] { harness.runner().corrupt_memory(); });
  const RequestId id = harness.enqueue(request_for(prompt_of(18), 10));
  harness.finish();
  REQUIRE(harness.outcome(id).error.has_value());
  CHECK(harness.run(request_for(prompt_of(18), 10)).result().num_cached_tokens == 0);
}

}  // namespace trtstack::testing
