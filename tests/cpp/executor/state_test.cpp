// Where a hybrid model's snapshots are taken, and what they save. Blocks have four tokens.
#include <algorithm>

#include "fake_store.h"
#include "harness.h"

namespace trtstack::testing {
namespace {

Setup hybrid_setup(std::int32_t num_snapshots = 16) {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 256}};
  setup.state_pool = {.num_running = 8, .num_snapshots = num_snapshots};
  return setup;
}

Tokens followed_by(Tokens start, const Tokens& rest) {
  start.insert(start.end(), rest.begin(), rest.end());
  return start;
}

std::int32_t cached_tokens_of(Harness& harness, const Tokens& prompt, std::int32_t max_tokens = 1) {
  return harness.run(request_for(prompt, max_tokens)).result().num_cached_tokens;
}

}  // namespace

TEST_CASE("a chat's next turn starts from the last whole block of its answer") {
  Harness harness(hybrid_setup());
  const Tokens answer = harness.run(request_for(prompt_of(22), 21)).generated();
  // Two in the prompt, and one of the five that decoding has made.
  CHECK(harness.stats().back().kv_cache_stats.num_state_snapshots == 3);
  CHECK(cached_tokens_of(harness, followed_by(followed_by(prompt_of(22), answer), {1, 2})) == 40);
  CHECK(cached_tokens_of(harness, prompt_of(22)) == 20);
  // A template may rewrite the prompt's last tokens.
  CHECK(cached_tokens_of(harness, followed_by(prompt_of(18), prompt_of(9, 5))) == 12);
}

TEST_CASE("a snapshot is taken where a second prompt leaves the first") {
  Harness harness(hybrid_setup());
  for (const auto& [kind, cached] : {std::pair{1, 0}, {2, 0}, {3, 16}}) {
    CHECK(cached_tokens_of(harness, followed_by(prompt_of(17), prompt_of(30, kind))) == cached);
  }
}

TEST_CASE("prompts that arrive together compute what they share once") {
  Harness harness(hybrid_setup());
  harness.enqueue_all({request_for(followed_by(prompt_of(16), prompt_of(30, 1)), 2),
                       request_for(followed_by(prompt_of(16), prompt_of(30, 2)), 2),
                       request_for(followed_by(prompt_of(16), prompt_of(30, 3)), 2)});
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.context_tokens() == 16 + 3 * 30);
}

TEST_CASE("a request's sequences fork together from its last whole block, even with reuse off") {
  Setup setup = hybrid_setup();
  setup.config.kv_cache_config.enable_block_reuse = false;
  Harness harness(setup);
  Request request = request_for(prompt_of(23), 6);
  request.sampling_config = {.top_k = 5, .num_return_sequences = 4};
  harness.run(request);
  CHECK(harness.context_tokens() == 23 + 3 * 3);
  CHECK(std::ranges::count_if(harness.stats(), [](const IterationStats& step) {
          return step.inflight_batching_stats.num_context_requests > 0;
        }) == 2);
  CHECK(harness.stats().back().kv_cache_stats.num_state_snapshots == 0);
}

TEST_CASE("no more sequences run than have a slot") {
  Setup setup = hybrid_setup(0);
  setup.state_pool.num_running = 2;
  Harness harness(setup);
  for (int kind = 0; kind < 5; ++kind) harness.enqueue(request_for(prompt_of(9, kind), 30));
  harness.finish();
  harness.check_all_against_solo();
  for (const Batch& batch : harness.batches()) CHECK(batch.slices.size() <= 2);
}

TEST_CASE("a snapshot that was reused outlasts many that were not") {
  Harness harness(hybrid_setup(4));
  cached_tokens_of(harness, prompt_of(6));
  CHECK(cached_tokens_of(harness, prompt_of(6)) == 4);
  for (int kind = 1; kind < 9; ++kind) cached_tokens_of(harness, prompt_of(20, kind), 9);
  CHECK(cached_tokens_of(harness, prompt_of(6)) == 4);
  CHECK(cached_tokens_of(harness, prompt_of(20, 1)) == 0);
}

TEST_CASE("a prefill worker hands its state over, and so does the end of a turn") {
  FakeStoreState store;
  Setup setup = hybrid_setup();
  setup.config.kv_cache_config.store_url = serve_fake_store(store);
  Request request = request_for(prompt_of(22), 21);
  request.kv_transfer = KvTransfer::kSend;
  const Tokens answer = Harness(setup).run(request).generated();

  request.kv_transfer = KvTransfer::kReceive;
  CHECK(Harness(setup).run(request).result().num_cached_tokens == 20);
  request.input_token_ids = followed_by(prompt_of(22), answer);
  CHECK(Harness(setup).run(request).result().num_cached_tokens == 40);
}

TEST_CASE("what a hybrid cannot do is refused by name") {
  Setup setup = hybrid_setup(0);
  const auto refusal_of = [](const Setup& tried, const char* words) {
    CHECK_THROWS_WITH_AS(Harness{tried}, doctest::Contains(words), std::invalid_argument);
  };
  setup.config.speculative_config.emplace();
  refusal_of(setup, "speculative_config needs a state_cache_size");
  setup.config.kv_cache_config.host_cache_size = 1U << 20U;
  refusal_of(setup, "store_url need a state_cache_size");
  setup.config.kv_cache_config.enable_partial_reuse = true;
  refusal_of(setup, "enable_partial_reuse");
}

}  // namespace trtstack::testing
