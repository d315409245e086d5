#include "executor/channels/response_queue.h"

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <string>
#include <utility>

namespace trtstack {
namespace {

std::vector<Response> to_responses(std::vector<Update>& updates) {
  std::vector<Response> responses;
  responses.reserve(updates.size());
  for (Update& update : updates) responses.push_back(std::move(update).to_response());
  return responses;
}

}  // namespace

void ResponseQueue::expect(std::span<const RequestId> ids) {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : ids) by_id_.emplace(id, empty_.insert(empty_.end(), {.id = id}));
}

void ResponseQueue::withdraw(std::span<const RequestId> ids) {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : ids) empty_.erase(by_id_.extract(id).mapped());
}

void ResponseQueue::deliver(std::vector<Update>& updates) {
  if (updates.empty()) return;
  {
    const std::lock_guard lock(mutex_);
    std::ranges::move(updates, std::back_inserter(unsorted_));
  }
  delivered_.notify_all();
  updates.clear();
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
  wait_until_true(delivered_, lock, timeout,
                  [this] { return stopped_ || !ready_.empty() || !unsorted_.empty(); });
  std::vector<Update> updates;
  updates.reserve(num_sorted_ + unsorted_.size());
  while (!ready_.empty()) drain(ready_.begin(), updates);
  for (Update& update : unsorted_) {
    if (update.is_final()) empty_.erase(by_id_.extract(update.request_id).mapped());
    updates.push_back(std::move(update));
  }
  unsorted_.clear();
  lock.unlock();
  return to_responses(updates);
}

std::vector<Response> ResponseQueue::await(RequestId id, Timeout timeout) {
  std::unique_lock lock(mutex_);
  auto found = by_id_.find(id);
  if (found == by_id_.end()) {
    throw std::invalid_argument("request id " + std::to_string(id) +
                                " is unknown, or its last response has already been taken");
  }
  wait_until_true(delivered_, lock, timeout, [&] {
    sort_into_mailboxes();
    found = by_id_.find(id);  // another thread may take the last response meanwhile
    return stopped_ || found == by_id_.end() || !found->second->updates.empty();
  });
  std::vector<Update> updates;
  if (found != by_id_.end() && !found->second->updates.empty()) drain(found->second, updates);
  lock.unlock();
  return to_responses(updates);
}

std::size_t ResponseQueue::num_ready(std::optional<RequestId> id) {
  const std::lock_guard lock(mutex_);
  if (!id) return num_sorted_ + unsorted_.size();
  sort_into_mailboxes();
  const auto found = by_id_.find(*id);
  return found == by_id_.end() ? 0 : found->second->updates.size();
}

void ResponseQueue::sort_into_mailboxes() {
  for (Update& update : unsorted_) {
    const Mailboxes::iterator mailbox = by_id_.at(update.request_id);
    if (mailbox->updates.empty()) ready_.splice(ready_.end(), empty_, mailbox);
    mailbox->updates.push_back(std::move(update));
  }
  num_sorted_ += unsorted_.size();
  unsorted_.clear();
}

void ResponseQueue::drain(Mailboxes::iterator mailbox, std::vector<Update>& out) {
  std::ranges::move(mailbox->updates, std::back_inserter(out));
  num_sorted_ -= mailbox->updates.size();
  mailbox->updates.clear();
  if (out.back().is_final()) {
    by_id_.erase(mailbox->id);
    ready_.erase(mailbox);
  } else {
    empty_.splice(empty_.end(), ready_, mailbox);
  }
}

}  // namespace trtstack
