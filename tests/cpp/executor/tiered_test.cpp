// The scheduler's side of the KV tiers.
#include <mutex>
#include <thread>

#include "fake_store.h"
#include "harness.h"

namespace trtstack::testing {
namespace {

Request transferring(KvTransfer transfer) {
  Request request = request_for(prompt_of(21), transfer == KvTransfer::kSend ? 1 : 10);
  request.kv_transfer = transfer;
  return request;
}

Setup with_store(FakeStoreState& store) {
  Setup setup = at_each_depth();
  setup.config.kv_cache_config.store_url = serve_fake_store(store);
  return setup;
}

void await_responses_of(Harness& harness, RequestId id) {
  while (harness.executor().get_num_responses_ready(id) == 0) std::this_thread::yield();
}

}  // namespace

TEST_CASE("a sender ends only once its prompt is stored, and a receiver computes the rest") {
  FakeStoreState store;
  const Setup setup = with_store(store);
  Harness sender(setup);
  std::unique_lock stall(store.writes);
  const auto ids = sender.enqueue_all({transferring(KvTransfer::kSend), request_for({1}, 30)});
  await_responses_of(sender, ids[1]);
  CHECK_FALSE(sender.executor().shutdown(std::chrono::milliseconds(0)));
  CHECK(sender.executor().get_num_responses_ready(ids[0]) == 0);
  stall.unlock();
  sender.finish();
  sender.check_all_against_solo();

  Harness receiver(setup);
  CHECK(receiver.run(transferring(KvTransfer::kReceive)).result().num_cached_tokens == 20);
  CHECK(receiver.context_tokens() == 1);
}

TEST_CASE("a request that waits for a tier holds up no other, and can be cancelled") {
  FakeStoreState store;
  const Setup setup = with_store(store);
  Harness{setup}.run(transferring(KvTransfer::kSend));

  Harness harness(setup);
  const std::lock_guard stall(store.reads);
  const RequestId waiting = harness.enqueue(transferring(KvTransfer::kReceive));
  while (store.num_reads == 0) std::this_thread::yield();
  await_responses_of(harness, harness.enqueue(request_for({1}, 30)));
  harness.executor().cancel_request(waiting);
  harness.finish();
  harness.check_all_against_solo();
  CHECK(harness.outcome(waiting).result().finish_reason == FinishReason::kCancelled);
  CHECK(harness.context_tokens() == 1);
}

}  // namespace trtstack::testing
