#include "executor/response_queue.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <string>
#include <utility>

namespace trtstack {

void ResponseQueue::expect(std::span<const RequestId> ids) {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : ids) by_id_.emplace(id, empty_.insert(empty_.end(), {.id = id}));
}

void ResponseQueue::withdraw(std::span<const RequestId> ids) {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : ids) empty_.erase(by_id_.extract(id).mapped());
}

void ResponseQueue::deliver(std::vector<Response>& responses) {
  if (responses.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    for (Response& response : responses) {
      const Mailboxes::iterator mailbox = by_id_.at(response.request_id);
      if (mailbox->responses.empty()) ready_.splice(ready_.end(), empty_, mailbox);
      mailbox->responses.push_back(std::move(response));
    }
    num_ready_ += responses.size();
  }
  delivered_.notify_all();
  responses.clear();
}

void ResponseQueue::stop() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  delivered_.notify_all();
}

bool ResponseQueue::await_stop(Timeout timeout) {
  std::unique_lock lock(mutex_);
  wait_until_true(delivered_, lock, timeout, [this] { return stopped_; });
  return stopped_;
}

std::vector<Response> ResponseQueue::await_any(Timeout timeout) {
  std::unique_lock lock(mutex_);
  wait_until_true(delivered_, lock, timeout, [this] { return stopped_ || !ready_.empty(); });
  std::vector<Response> responses;
  responses.reserve(num_ready_);
  while (!ready_.empty()) drain(ready_.begin(), responses);
  return responses;
}

std::vector<Response> ResponseQueue::await(RequestId id, Timeout timeout) {
  std::unique_lock lock(mutex_);
  auto found = by_id_.find(id);
  if (found == by_id_.end()) {
    throw std::invalid_argument("request id " + std::to_string(id) +
                                " is unknown, or its last response has already been taken");
  }
  wait_until_true(delivered_, lock, timeout, [&] {
    found = by_id_.find(id);  // another thread may take the last response meanwhile
    return stopped_ || found == by_id_.end() || !found->second->responses.empty();
  });
  std::vector<Response> responses;
  if (found != by_id_.end() && !found->second->responses.empty()) drain(found->second, responses);
  return responses;
}

std::size_t ResponseQueue::num_ready(std::optional<RequestId> id) const {
  const std::lock_guard lock(mutex_);
  if (!id) return num_ready_;
  const auto found = by_id_.find(*id);
  return found == by_id_.end() ? 0 : found->second->responses.size();
}

// The mailbox keeps its capacity, so that delivering to it does not allocate.
void ResponseQueue::drain(Mailboxes::iterator mailbox, std::vector<Response>& out) {
  std::ranges::move(mailbox->responses, std::back_inserter(out));
  num_ready_ -= mailbox->responses.size();
  mailbox->responses.clear();
  if (out.back().result.is_final) {
    by_id_.erase(mailbox->id);
    ready_.erase(mailbox);
  } else {
    empty_.splice(empty_.end(), ready_, mailbox);
  }
}

}  // namespace trtstack
