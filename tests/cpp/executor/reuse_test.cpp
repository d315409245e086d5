#include <algorithm>

#include "harness.h"

namespace trtstack::testing {
namespace {

Request continuing(Tokens prefix, const Tokens& more) {
  prefix.insert(prefix.end(), more.begin(), more.end());
  return request_for(prefix, 4);
}

}  // namespace

TEST_CASE("a second turn reuses the prompt and the generated tokens") {
  Setup setup = at_each_depth();
  for (const auto& [reuse, partial, expected] :
       {std::tuple(true, true, 15), std::tuple(true, false, 12), std::tuple(false, true, 0)}) {
    setup.config.kv_cache_config = {.enable_block_reuse = reuse, .enable_partial_reuse = partial};
    Harness harness(setup);
    const Tokens text = harness.run(request_for(prompt_of(10), 6)).result().output_token_ids;
    CHECK(harness.run(continuing(text, {1, 2})).result().num_cached_tokens == expected);
    CHECK(harness.context_tokens() == 10 + 18 - expected);
  }
}

TEST_CASE("a salt keeps requests apart") {
  Harness harness({});
  const auto cached_with = [&](const char* salt) {
    Request request = request_for(prompt_of(12), 1);
    request.cache_salt = salt;
    return harness.run(request).result().num_cached_tokens;
  };
  CHECK(cached_with("a") == 0);
  CHECK(cached_with("b") == 0);
  CHECK(cached_with("") == 0);
  CHECK(cached_with("a") == 8);
}

TEST_CASE("a guess at part of a block costs the same whether it is right or wrong") {
  Harness harness(at_each_depth());
  Request secret = request_for(prompt_of(14), 1);
  secret.sampling_config.num_return_sequences = 2;
  harness.run(secret);
  for (const std::int32_t known : {8, 9, 10, 12, 13}) {
    const auto cost_of = [&](TokenId guess) {
      const std::int32_t before = harness.context_tokens();
      Request request = continuing(prompt_of(known), {guess, kPoisonToken - 1});
      request.max_tokens = 1;
      request.sampling_config.num_return_sequences = 3;
      const std::int32_t cached = harness.run(request).result().num_cached_tokens;
      return std::pair(cached, harness.context_tokens() - before);
    };
    const TokenId right = secret.input_token_ids[known];
    CHECK(cost_of(right) == cost_of((right + 1) % kPoisonToken));
  }
}

TEST_CASE("requests that arrive together compute their prefix once, and hold up no other") {
  Harness harness(at_each_depth());
  std::vector<Request> requests;
  for (TokenId i = 0; i < 5; ++i) requests.push_back(continuing(prompt_of(41), {i, i}));
  requests.push_back(request_for(prompt_of(7, 1), 1));
  harness.enqueue_all(requests);
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.context_tokens() == 40 + 5 * 3 + 7);
  CHECK(harness.batches().front().tokens.size() == 43 + 7);
}

TEST_CASE("a cancelled leader lets its followers go on from what it computed") {
  Setup setup = at_each_depth();
  setup.max_tokens = 8;
  Harness harness(setup);
  harness.at_submit(2, [&] { harness.executor().cancel_request(1); });
  const auto ids =
      harness.enqueue_all({continuing(prompt_of(40), {0}), continuing(prompt_of(40), {1}),
                           continuing(prompt_of(40), {2})});
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.outcome(ids[0]).result().finish_reason == FinishReason::kCancelled);
  CHECK(harness.outcome(ids[1]).result().num_cached_tokens >= 8);
  CHECK(harness.outcome(ids[2]).result().num_cached_tokens == 40);
}

TEST_CASE("a request's sequences share its prompt with reuse off, and may outnumber the batch") {
  Setup setup = at_each_depth();
  setup.config.kv_cache_config.enable_block_reuse = false;
  Harness harness(setup);
  Request request = request_for(prompt_of(42), 3);
  request.sampling_config = {.top_k = 0, .num_return_sequences = 20};
  CHECK(harness.run(request).result().num_cached_tokens == 0);
  // The first of each later batch finds the prompt's last block filled, and computes it again.
  CHECK(harness.context_tokens() <= 42 + 19 + 2);
  for (const IterationStats& iteration : harness.stats()) {
    CHECK(iteration.kv_cache_stats.used_num_blocks <= 11 + 2 * setup.max_slices);
  }

  // Nothing stays cached, so the next request takes the lowest blocks.
  harness.run(request_for(prompt_of(42), 1));
  CHECK(std::ranges::max(harness.batches().back().block_tables.front()) == 10);
}

TEST_CASE("a request's sequences each compute one token of its prompt, wherever that ends") {
  const Setup setup = at_each_depth();
  for (const std::int32_t length : {3, 8, 9, 11}) {
    for (const std::int32_t max_tokens : {1, 6}) {
      Harness harness(setup);
      Request request = request_for(prompt_of(length), max_tokens);
      request.sampling_config = {.top_k = 0, .num_return_sequences = 5};
      harness.run(request);
      CHECK(harness.context_tokens() == length + 4);
    }
  }
}

TEST_CASE("a windowed group serves a sequence longer than its pool, and still reuses") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 64}, {.num_blocks = 5, .window = 8}};
  Harness harness(setup);
  REQUIRE(harness.executor().limits().max_seq_len == 128);
  const Tokens text = harness.run(request_for(prompt_of(60), 30)).result().output_token_ids;
  CHECK(harness.run(continuing(text, {1})).result().num_cached_tokens == 88);
  // The window at this length has been evicted, though the full group has all of it.
  CHECK(harness.run(request_for(prompt_of(40), 2)).result().num_cached_tokens == 0);
}

TEST_CASE("block counts reach the statistics and the request's metrics") {
  Harness harness({});
  Request request = request_for(prompt_of(13), 1);
  request.output_config.return_perf_metrics = true;
  harness.run(request);
  const RequestPerfMetrics metrics = harness.run(request).result().perf_metrics.value();
  CHECK(metrics.num_reused_blocks == 3);
  CHECK(metrics.num_missed_blocks == 1);
  CHECK(metrics.num_new_allocated_blocks == 1);
  CHECK(metrics.num_total_allocated_blocks == 4);
  CHECK(metrics.arrival_time <= metrics.first_scheduled_time.value());
  CHECK(metrics.first_scheduled_time <= metrics.first_token_time.value());
  CHECK(harness.stats().back().kv_cache_stats.cache_hit_rate == 3.0F / 8);
}

}  // namespace trtstack::testing
