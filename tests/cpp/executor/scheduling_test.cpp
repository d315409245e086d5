#include <algorithm>

#include "executor/steps/chunking.h"
#include "harness.h"

namespace trtstack::testing {
namespace {

using Sizes = std::vector<std::int32_t>;

Request with_priority(Request request, float priority) {
  request.priority = priority;
  return request;
}

Sizes finishing_places(const Harness& harness, const std::vector<RequestId>& ids) {
  Sizes places;
  for (const RequestId id : ids) places.push_back(harness.outcome(id).place.value());
  return places;
}

Sizes slices_per_step(const Harness& harness) {
  Sizes counts;
  for (const Batch& batch : harness.batches()) counts.push_back(std::ssize(batch.slices));
  return counts;
}

}  // namespace

TEST_CASE("chunking divides the budget in order, equally, or not at all") {
  const auto cut = [](Sizes sizes, std::int32_t budget, ContextChunkingPolicy policy) {
    cut_into_chunks(sizes, budget, policy);
    return sizes;
  };
  CHECK(cut({9, 2, 9}, 10, ContextChunkingPolicy::kFirstComeFirstServed) == Sizes{9, 1, 0});
  CHECK(cut({9, 2, 9}, 11, ContextChunkingPolicy::kEqualProgress) == Sizes{5, 2, 4});
  CHECK(cut({9, 0, 9, 9}, 2, ContextChunkingPolicy::kEqualProgress) == Sizes{1, 0, 1, 0});
  CHECK(cut({3, 4}, 20, ContextChunkingPolicy::kEqualProgress) == Sizes{3, 4});

  Sizes whole = {4, 7, 1};
  keep_whole_contexts(whole, 10, 16);
  CHECK(whole == Sizes{4, 0, 0});
}

TEST_CASE("a stream gets a token in every step while a long prompt is computed") {
  Setup setup = at_each_depth();
  setup.max_tokens = 8;
  Harness harness(setup);
  harness.at_submit(2,
                    [&] { harness.enqueue(with_priority(request_for(prompt_of(70, 1), 1), 1)); });
  harness.run(request_for(prompt_of(3), 20));
  harness.check_all_against_solo();
  CHECK(harness.batches().size() == 20);
  CHECK(std::ranges::count(slices_per_step(harness), 2) == 10);
}

TEST_CASE("short prompts pass a long one of their priority, and no other") {
  Setup setup = at_each_depth();
  setup.max_tokens = 8;
  Request large = request_for(prompt_of(120), 1);
  Sizes expected = {2, 1, 0};
  SUBCASE("plain") {}
  SUBCASE("scored") { large.output_config.prompt_log_probs = 1; }
  SUBCASE("urgent") {
    large.priority = 1;
    expected = {0, 1, 2};
  }
  Harness harness(setup);
  const auto ids = harness.enqueue_all(
      {large, request_for(prompt_of(12, 1), 1), request_for(prompt_of(3, 2), 1)});
  harness.finish();
  harness.check_all_against_solo();
  CHECK(finishing_places(harness, ids) == expected);
}

TEST_CASE("priority orders admission, and arrival breaks ties") {
  Setup setup = at_each_depth();
  setup.max_slices = 1;
  Harness harness(setup);
  const Request request = request_for({1}, 3);
  const auto ids = harness.enqueue_all(
      {with_priority(request, 0.1F), request, with_priority(request, 0.9F), request});
  harness.finish();
  CHECK(finishing_places(harness, ids) == Sizes{3, 1, 0, 2});
}

TEST_CASE("small requests do not pass a large one that waits for blocks") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 10}};
  Harness harness(setup);
  const auto ids = harness.enqueue_all({request_for({1}, 8), request_for(prompt_of(36), 4),
                                        request_for({2}, 1), request_for({3}, 1)});
  harness.finish();
  CHECK(finishing_places(harness, ids) == Sizes{0, 1, 2, 3});
}

TEST_CASE("the capacity policies differ in what they start") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 8}};
  setup.max_slices = 2;
  const auto run_under = [&](CapacitySchedulerPolicy policy, const std::vector<Request>& requests) {
    setup.config.scheduler_config.capacity_scheduler_policy = policy;
    Harness harness(setup);
    harness.enqueue_all(requests);
    harness.finish();
    harness.check_all_against_solo();
    return std::pair(slices_per_step(harness), harness.preemptions());
  };
  using enum CapacitySchedulerPolicy;
  const std::vector<Request> growing = {request_for({1}, 24), request_for({2}, 24)};
  CHECK(run_under(kGuaranteedNoEvict, growing) == std::pair(Sizes(48, 1), 0));
  const auto [slices, preemptions] = run_under(kMaxUtilization, growing);
  CHECK(slices.front() == 2);
  CHECK(preemptions == 1);

  const std::vector<Request> uneven = {request_for({1}, 1), request_for({2}, 4),
                                       request_for({3}, 2)};
  CHECK(run_under(kStaticBatch, uneven).first == Sizes{2, 1, 1, 1, 1, 1});
  CHECK(run_under(kGuaranteedNoEvict, uneven).first.size() == 4);
}

TEST_CASE("the lowest priority is preempted, and resumes with nothing repeated") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 10}};
  setup.config.scheduler_config.capacity_scheduler_policy =
      CapacitySchedulerPolicy::kMaxUtilization;
  setup.config.request_stats_max_iterations = 1000;
  Harness harness(setup);
  Request humble = with_priority(request_for(prompt_of(6), 30), 0.1F);
  humble.streaming = true;
  humble.output_config = {.return_log_probs = true, .prompt_log_probs = 1};
  harness.at_submit(3, [&] { harness.enqueue(request_for(prompt_of(6, 1), 30)); });
  harness.run(humble);
  harness.check_all_against_solo();

  std::vector<RequestId> paused;
  for (const auto& iteration : harness.executor().get_latest_request_stats()) {
    for (const RequestStats& request : iteration.request_stats) {
      if (request.paused) paused.push_back(request.id);
    }
  }
  REQUIRE_FALSE(paused.empty());
  CHECK(std::ranges::max(paused) == 1);
}

TEST_CASE("a sequence does not start in the blocks that the running ones are about to need") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 5}};
  setup.config.scheduler_config.capacity_scheduler_policy =
      CapacitySchedulerPolicy::kMaxUtilization;
  Harness harness(setup);
  harness.enqueue_all({request_for(prompt_of(8), 4), request_for(prompt_of(11, 1), 4)});
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.preemptions() == 0);
  CHECK(harness.context_tokens() == 8 + 11);
}

TEST_CASE("under overload, preemption neither thrashes nor leaves a request behind") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 150}};
  setup.max_slices = setup.max_outputs = 64;
  setup.config.scheduler_config.capacity_scheduler_policy =
      CapacitySchedulerPolicy::kMaxUtilization;
  setup.config.kv_cache_config.enable_block_reuse = false;  // so a preemption loses everything
  Harness harness(setup);
  std::vector<Request> requests;
  std::int32_t prompt_tokens = 0;
  for (std::int32_t i = 0; i < 80; ++i) {
    const std::int32_t length = 20 + i * 37 % 50;
    requests.push_back(request_for(prompt_of(length, i % 8), 40));
    prompt_tokens += length;
  }
  const auto ids = harness.enqueue_all(requests);
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.preemptions() > 0);
  CHECK(harness.context_tokens() < prompt_tokens * 3 / 2);
  const Sizes places = finishing_places(harness, ids);
  for (std::int32_t i = 0; i < std::ssize(places); ++i) CHECK(places[i] < i + 8);
}

TEST_CASE("a long prompt does not crawl through a windowed pool that is reserved to the brim") {
  Setup setup = at_each_depth();
  setup.pools = {{.num_blocks = 400}, {.num_blocks = 48, .window = 8}};  // 3 blocks for each
  setup.max_slices = setup.max_outputs = 16;
  Harness harness(setup);
  std::vector<Request> requests;
  for (std::int32_t i = 0; i < 15; ++i) requests.push_back(request_for({i}, 20 + 2 * i));
  requests.push_back(request_for(prompt_of(120, 20), 1));
  harness.enqueue_all(requests);
  harness.finish();
  harness.check_all_against_solo();
  const auto has_prompt = [](const IterationStats& step) {
    return step.inflight_batching_stats.num_ctx_tokens > 1;
  };
  CHECK(std::ranges::count_if(harness.stats(), has_prompt) < 8);
}

TEST_CASE("statistics follow a request through its stages") {
  Harness harness(
      {.max_tokens = 4, .config = {.max_batch_size = 1, .request_stats_max_iterations = 9}});
  harness.enqueue_all({request_for(prompt_of(6), 2), request_for({1}, 1)});
  harness.finish();
  const IterationStats& first = harness.stats().front();
  CHECK(first.timestamp.size() == std::string_view("12-31-2025 23:59:59.123456").size());
  CHECK(first.num_active_requests == 1);
  CHECK(first.num_queued_requests == 1);
  CHECK(first.kv_cache_stats.used_num_blocks == 1);
  CHECK(first.pinned_mem_usage == 3);
  CHECK(harness.stats().at(2).num_completed_requests == 1);

  const auto iterations = harness.executor().get_latest_request_stats();
  REQUIRE(iterations.size() == 4);
  CHECK(iterations[0].request_stats.at(0).stage == RequestStage::kContextInProgress);
  CHECK(iterations[0].request_stats.at(0).context_prefill_position == 4);
  CHECK(iterations[0].request_stats.at(0).scheduled);
  CHECK(iterations[0].request_stats.at(1).stage == RequestStage::kQueued);
  CHECK(iterations[1].request_stats.at(0).stage == RequestStage::kGenerationInProgress);
  CHECK(iterations[2].request_stats.at(0).stage == RequestStage::kGenerationComplete);
  CHECK(iterations[2].request_stats.at(0).num_generated_tokens == 2);
}

TEST_CASE("only the latest iterations are kept") {
  Harness harness({.config = {.iter_stats_max_iterations = 3}});
  harness.run(request_for({1}, 10));
  REQUIRE(harness.stats().size() == 3);
  CHECK(harness.stats().back().iter == 9);
}

}  // namespace trtstack::testing
