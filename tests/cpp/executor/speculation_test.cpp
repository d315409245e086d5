#include <algorithm>
#include <functional>
#include <stdexcept>

#include "executor/speculation/speculator.h"
#include "harness.h"

namespace trtstack::testing {
namespace {

Setup with_draft_model(std::int32_t wrong_every) {
  Setup setup = at_each_depth();
  setup.config.speculative_config = {.max_draft_len = 5, .adaptive = false};
  setup.draft = {.tokens_per_block = 8, .wrong_every = wrong_every};
  return setup;
}

// The steps that were submitted before the host knew how many of the last one's drafts stayed.
std::ptrdiff_t steps_ahead(const Harness& harness) {
  return std::ranges::count_if(
      harness.batches(), [](const Batch& batch) { return batch.links.front().previous != kNone; });
}

// Decodes `text` from its 100th token on, where a step of n tokens takes cost(n) seconds. Returns
// how many times sooner it ends than with one token a step. With `wrong_every`, there is a head
// too, which errs at one in so many positions, and whose pass takes 0.03 s.
double speedup_by_lookup(const Tokens& text, const std::function<double(std::int32_t)>& cost,
                         std::int32_t wrong_every = 0) {
  constexpr std::int32_t kPrompt = 100;
  const auto length = static_cast<std::int32_t>(text.size());
  KvCache cache({{.num_blocks = length}}, 4, true);
  RunnerInfo runner{.max_outputs = 64};
  if (wrong_every > 0) runner.draft_head = DraftHeadInfo{1, 4};
  ExecutorLimits limits{.max_num_tokens = 64};
  limits.max_seq_len = length;
  Speculator speculator({}, nullptr, cache, limits, runner);
  RequestState request(1, request_for({text.begin(), text.begin() + kPrompt}, length - kPrompt),
                       false);
  Sequence& sequence = request.sequences.front();
  sequence.prepare();
  sequence.phase = Phase::kDecoding;
  REQUIRE(cache.open(sequence.kv, {}, {}, kPrompt, length));

  double seconds = 0;
  while (sequence.length() < length) {
    const std::int32_t known = sequence.length();
    cache.append(sequence.kv, known - sequence.kv.length());
    PlannedStep step{.slices = {{&sequence, known - 1, known}}, .stats = {.num_gen_requests = 1}};
    speculator.add_drafts(step);
    step.num_accepted = common_prefix_length(step.drafts, TokenSpan(text).subspan(known));
    cache.roll_back(sequence.kv, known + step.num_accepted);
    sequence.tokens.assign(text.begin(), text.begin() + known + step.num_accepted + 1);
    std::vector<SampledToken> guesses(step.num_guessers > 0 ? step.guess_depth : 0);
    for (std::int32_t position = sequence.length(); SampledToken& guess : guesses) {
      guess.token = text[position % length] + (position % wrong_every == 0 ? 1 : 0);
      guess.log_prob = -0.5F;
      ++position;
    }
    const float guess_seconds = 0.03F * static_cast<float>(guesses.size());
    const Seconds time(cost(1 + step.slices.front().num_drafts) + guess_seconds);
    step.duration = std::chrono::duration_cast<Clock::duration>(time);
    seconds += time.count();
    speculator.observe(step, {.guesses = guesses, .guess_seconds = guess_seconds});
  }
  return (length - kPrompt) * cost(1) / seconds;
}

}  // namespace

TEST_CASE("a draft model that is the target's equal is always accepted, whatever the sampling") {
  Harness harness(with_draft_model(0));
  Request request = request_for(prompt_of(9), 61);
  request.sampling_config = {.top_k = 0, .seed = 7, .frequency_penalty = 0.6F};
  request.logit_bias = {{3, 4.0F}};
  request.bad_words = {{3, 3, 3}};
  harness.run(request);
  CHECK(harness.batches().size() == 1 + 60 / 6);
  CHECK(harness.stats().back().spec_decoding_stats.num_draft_tokens == 50);
  CHECK(harness.stats().back().spec_decoding_stats.num_accepted_tokens == 50);
  CHECK(harness.stats()[1].inflight_batching_stats.avg_num_decoded_tokens_per_iter == 6);
}

TEST_CASE("after a rejection the draft model goes on from the accepted tokens") {
  const Setup setup = with_draft_model(4);
  Harness harness(setup);
  harness.run(request_for(prompt_of(8), 61));
  // With two in flight, the step after the prompt is planned before there is a token to go on from.
  CHECK(std::ssize(harness.batches()) == setup.steps_in_flight + 60 / 4);
}

TEST_CASE("a draft model catches up with a long prompt one chunk a step") {
  Setup setup = with_draft_model(0);
  setup.draft->max_tokens = 16;
  Harness harness(setup);
  harness.run(request_for(prompt_of(40), 20));
  CHECK(harness.batches()[setup.steps_in_flight + 1].tokens.size() == 1);
  CHECK(harness.batches()[setup.steps_in_flight + 2].tokens.size() == 6);
}

TEST_CASE("a draft model that fails costs no request") {
  Setup setup = with_draft_model(0);
  setup.draft->on_collect = [steps = 0]() mutable {
    if (++steps == 8) throw std::runtime_error("a failure that the test asked for");
  };
  Harness harness(setup);
  CHECK(harness.run(request_for(prompt_of(8), 40)).generated().size() == 40);
  CHECK(harness.batches().back().tokens.size() == 1);
  CHECK_FALSE(harness.executor().failure());
}

TEST_CASE("the host stays a step ahead of a draft head, unless its draws depend on their past") {
  Setup setup{.steps_in_flight = 2, .max_rows_ahead = 8, .draft_head = DraftHeadInfo{8, 8}};
  setup.config.speculative_config = {.max_draft_len = 3, .adaptive = false};
  setup.pools.push_back({.num_blocks = 16, .window = 6});
  SUBCASE("with recurrent state") { setup.state_pool = {2, 16}; }
  SUBCASE("without") {}
  Request request = request_for(prompt_of(8), 100);
  Harness ahead(setup);
  ahead.run(request);
  CHECK(ahead.batches().size() < 46);
  CHECK(steps_ahead(ahead) > 35);

  request.sampling_config.presence_penalty = 0.1F;
  Harness waiting(setup);
  waiting.run(request);
  CHECK(waiting.batches().size() < 60);
  CHECK(steps_ahead(waiting) == 0);
}

TEST_CASE("lookup drafts ahead only where it has long been right") {
  Setup setup{.steps_in_flight = 2, .max_rows_ahead = 8};
  setup.config.speculative_config = {.max_draft_len = 2, .adaptive = false};
  Request request = request_for(prompt_of(8), 100);
  Harness varied(setup);
  varied.run(request);
  CHECK(steps_ahead(varied) == 0);

  request.logit_bias = {{3, 100.0F}};
  Harness repeated(setup);
  repeated.run(request);
  CHECK(steps_ahead(repeated) > 10);
  const SpecDecodingStats& drafts = repeated.stats().back().spec_decoding_stats;
  CHECK(drafts.num_accepted_tokens == drafts.num_draft_tokens);
}

TEST_CASE("the length of drafts follows what they gain and what they cost") {
  const auto nearly_free = [](std::int32_t tokens) { return 1 + 0.02 * tokens; };
  const auto proportional = [](std::int32_t tokens) { return 1.0 * tokens; };
  const auto free_up_to_4 = [](std::int32_t tokens) { return tokens <= 4 ? 1.0 : 4.0; };
  const auto costly = [](std::int32_t tokens) { return 0.6 + 0.4 * tokens; };

  const Tokens noise = prompt_of(1000);
  Tokens copies = noise;
  for (std::size_t i = 90; i < copies.size(); ++i) copies[i] = copies[i - 90];
  CHECK(speedup_by_lookup(copies, nearly_free) > 7);
  CHECK(speedup_by_lookup(copies, free_up_to_4) > 3.6);
  CHECK(speedup_by_lookup(copies, proportional) > 0.99);
  CHECK(speedup_by_lookup(noise, costly) > 0.97);
}

TEST_CASE("a draft head and lookup each draft where the other would be wrong") {
  const auto nearly_free = [](std::int32_t tokens) { return 1 + 0.02 * tokens; };
  const Tokens noise = prompt_of(1000);
  Tokens copies = noise;
  for (std::size_t i = 90; i < copies.size(); ++i) copies[i] = copies[i - 90];
  Tokens false_matches = noise;
  for (TokenId& token : false_matches) token %= 5;

  CHECK(speedup_by_lookup(copies, nearly_free, 1) > 6.5);
  CHECK(speedup_by_lookup(copies, nearly_free, 3) > 6.5);
  CHECK(speedup_by_lookup(noise, nearly_free, 3) > 2.4);
  CHECK(speedup_by_lookup(false_matches, nearly_free, 3) > 2.4);
  CHECK(speedup_by_lookup(noise, nearly_free, 1) > 0.97);
}

TEST_CASE("one slow step rules out no size, and two in a row are believed") {
  StepCosts costs;
  costs.record(1, Seconds(1));
  for (const double seconds : {50.0, 1.1, 1.1, 50.0, 1.1}) {
    costs.record(2, Seconds(seconds));
    CHECK(costs.estimate(2) < Seconds(1.2));
  }
  costs.record(4, Seconds(4));
  costs.record(4, Seconds(4));
  CHECK(costs.estimate(4) == Seconds(4));
}

TEST_CASE("a speculative config that cannot be honoured is refused") {
  Setup setup;
  setup.config.speculative_config = {.max_draft_len = 33};
  CHECK_THROWS_WITH(Harness{setup}, doctest::Contains("max_draft_len must be between 0 and 32"));
  setup.config.speculative_config = {.draft_engine = "draft"};
  CHECK_THROWS_WITH(Harness{setup}, doctest::Contains("pass a draft runner"));
}

}  // namespace trtstack::testing
