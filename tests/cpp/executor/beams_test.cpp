// What beams cost and what they refuse. The property test has what they generate.
#include <algorithm>
#include <string>
#include <vector>

#include "harness.h"

namespace trtstack::testing {
namespace {

Request search_for(Tokens prompt, std::int32_t max_tokens, std::int32_t width) {
  Request request = request_for(std::move(prompt), max_tokens);
  request.sampling_config.beam_width = width;
  return request;
}

Setup each_kind_of_cache() {
  Setup setup;
  SUBCASE("full") { setup = at_each_depth(); }
  SUBCASE("windowed") {
    setup = at_each_depth();
    setup.pools.push_back({.num_blocks = 24, .window = 6});
  }
  SUBCASE("recurrent") {
    setup = at_each_depth();
    setup.state_pool = {8, 8};
  }
  return setup;
}

}  // namespace

TEST_CASE("beams share their blocks, compute no token twice, and batch with other requests") {
  Setup setup = each_kind_of_cache();
  setup.config.kv_cache_config.enable_block_reuse = false;
  Harness harness(setup);
  harness.enqueue_all({search_for(prompt_of(41), 20, 4), request_for(prompt_of(5, 1), 20)});
  harness.finish();
  harness.check_all_against_solo();

  CHECK(harness.context_tokens() == 41 + 5);
  CHECK(harness.total(&InflightBatchingStats::num_gen_requests) == (4 + 1) * 19);
  CHECK(harness.batches().size() == 20);
  for (const Batch& batch : harness.batches()) {
    CHECK(batch.returned_logits.empty());
    if (batch.slices.size() < 5) continue;
    CHECK(std::ranges::count(batch.block_tables[0], batch.block_tables[0][9]) == 4);
  }
}

TEST_CASE("a crowd of searches is never preempted under GUARANTEED_NO_EVICT") {
  Setup setup = each_kind_of_cache();
  setup.pools.front().num_blocks = 40;
  setup.config.scheduler_config.capacity_scheduler_policy =
      CapacitySchedulerPolicy::kGuaranteedNoEvict;
  Harness harness(setup);
  std::vector<Request> requests;
  for (std::int32_t i = 0; i < 12; ++i) {
    requests.push_back(search_for(prompt_of(10, i), 8 + i, 1 + i % 4));
  }
  harness.enqueue_all(requests);
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.preemptions() == 0);
  CHECK(harness.context_tokens() == 12 * 10);
}

TEST_CASE("beams take turns in a pool that holds only one of them") {
  Setup setup = each_kind_of_cache();
  setup.pools.front().num_blocks = 6;
  Harness harness(setup);
  CHECK_FALSE(harness.run(search_for(prompt_of(9), 15, 4)).error);
  CHECK(harness.preemptions() > 0);
}

TEST_CASE("what beams cannot do is refused by name") {
  Setup setup;
  setup.config.max_beam_width = 4;
  Harness harness(setup);
  Request request = search_for(prompt_of(3), 4, 2);
  std::string cause;
  SUBCASE("too wide") {
    request.sampling_config.beam_width = 5;
    cause = "max_beam_width is 4";
  }
  SUBCASE("wider than the batch") {
    request.sampling_config.beam_width = 9;
    cause = "max_batch_size is 8";
  }
  SUBCASE("more sequences than beams") {
    request.sampling_config.num_return_sequences = 3;
    cause = "num_return_sequences";
  }
  SUBCASE("a grammar") {
    request.guided_decoding_params = {GuideType::kRegex, "1"};
    cause = "guided_decoding_params";
  }
  SUBCASE("a stream of deltas") {
    request.streaming = true;
    cause = "return_all_generated_tokens";
  }
  SUBCASE("a length penalty without beams") {
    request.sampling_config = {.length_penalty = 0.5F};
    cause = "length_penalty";
  }
  const RequestId id = harness.enqueue(request);
  harness.finish();
  CHECK(harness.outcome(id).error.value_or("").find(cause) != std::string::npos);
}

}  // namespace trtstack::testing
