// Logits processors: how they are found, batched and blamed. The property test has the rest.
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "harness.h"

namespace trtstack::testing {

TEST_CASE("a processor that fails takes only its own request with it") {
  constexpr std::uint64_t kCulprit = 7;
  bool throws = true;
  const auto processor = [&](const NextLogits& next) {
    ban_and_favour(next);
    if (next.client_id != kCulprit || next.tokens.front().size() < 6) return;
    if (throws) throw std::runtime_error("no more");
    next.logits[3] = NAN;
  };
  std::size_t largest_batch = 0;
  Setup setup{.steps_in_flight = 2};
  setup.config.logits_post_processor_config = {
      .processor_map = {{"mine", processor}},
      .processor_batched = [&](std::span<const NextLogits> batch) {
        largest_batch = std::max(largest_batch, batch.size());
        std::ranges::for_each(batch, processor);
      }};
  std::string name;
  SUBCASE("named") { name = "mine"; }
  SUBCASE("batched") { name = kBatchedPostProcessorName; }
  SUBCASE("batched, leaving NaN") {
    name = kBatchedPostProcessorName;
    throws = false;
  }
  Harness harness(setup);
  std::vector<Request> requests(4, request_for(prompt_of(3), 8));
  requests[1].client_id = requests[3].client_id = kCulprit;
  requests[2].sampling_config.beam_width = requests[3].sampling_config.beam_width = 3;
  for (Request& request : requests) request.logits_post_processor_name = name;
  const std::vector<RequestId> ids = harness.enqueue_all(requests);
  harness.finish();

  CHECK(largest_batch == (name == "mine" ? 0 : 4));
  for (const std::size_t i : {1, 3}) {
    const Outcome& outcome = harness.outcome(ids[i]);
    CHECK(outcome.error.value_or("").find(throws ? "failed: no more" : "NaN") != std::string::npos);
    CHECK(outcome.error_kind == ErrorKind::kRefused);
  }
  for (const std::size_t i : {0, 2}) {
    requests[i].logits_post_processor_name.reset();
    requests[i].logits_post_processor = ban_and_favour;
  }
  CHECK(harness.outcome(ids[0]).generated() == harness.run(requests[0]).generated());
  CHECK(harness.outcome(ids[2]).searches.at(0).output_token_ids ==
        harness.run(requests[2]).searches.at(0).output_token_ids);
}

TEST_CASE("a processor that the executor was not given is refused") {
  Harness harness({});
  for (const std::string name : {"absent", "batched"}) {
    Request request = request_for(prompt_of(3), 2);
    request.logits_post_processor_name = name;
    const RequestId id = harness.enqueue(request);
    harness.finish();
    CHECK(harness.outcome(id).error.value_or("").find(name) != std::string::npos);
  }
}

}  // namespace trtstack::testing
