// Responses on their way to callers, who may wait for one request or for any.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <iterator>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "executor/channels/update.h"
#include "executor/clock.h"
#include "trtstack/response.h"

namespace trtstack {

class ResponseQueue {
 public:
  // Makes ids known, or takes back ones that were never enqueued.
  void expect(std::span<const RequestId> ids) {
    const std::lock_guard lock(mutex_);
    for (const RequestId id : ids) by_id_.emplace(id, empty_.insert(empty_.end(), {.id = id}));
  }

  void withdraw(std::span<const RequestId> ids) {
    const std::lock_guard lock(mutex_);
    for (const RequestId id : ids) empty_.erase(by_id_.extract(id).mapped());
  }

  // Empties `updates`, under one lock and with one notification. Sorting is left to callers.
  void deliver(std::vector<Update>& updates) {
    if (updates.empty()) return;
    {
      const std::lock_guard lock(mutex_);
      std::ranges::move(updates, std::back_inserter(unsorted_));
    }
    delivered_.notify_all();
    updates.clear();
  }

  // No more will come: waiting returns at once from now on.
  void stop() {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    delivered_.notify_all();
  }

  bool await_stop(Timeout timeout) {
    std::unique_lock lock(mutex_);
    wait_until_true(delivered_, lock, timeout, [this] { return stopped_; });
    return stopped_;
  }

  std::vector<Response> await_any(Timeout timeout) {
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

  // Throws std::invalid_argument for an id that is unknown or whose last response was taken.
  std::vector<Response> await(RequestId id, Timeout timeout) {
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

  std::size_t num_ready(std::optional<RequestId> id) {
    const std::lock_guard lock(mutex_);
    if (!id) return num_sorted_ + unsorted_.size();
    sort_into_mailboxes();
    const auto found = by_id_.find(*id);
    return found == by_id_.end() ? 0 : found->second->updates.size();
  }

 private:
  static std::vector<Response> to_responses(std::vector<Update>& updates) {
    std::vector<Response> responses;
    responses.reserve(updates.size());
    for (Update& update : updates) responses.push_back(std::move(update).to_response());
    return responses;
  }

  struct Mailbox {
    RequestId id = 0;
    std::vector<Update> updates;
  };
  using Mailboxes = std::list<Mailbox>;

  void sort_into_mailboxes() {
    for (Update& update : unsorted_) {
      const Mailboxes::iterator mailbox = by_id_.at(update.request_id);
      if (mailbox->updates.empty()) ready_.splice(ready_.end(), empty_, mailbox);
      mailbox->updates.push_back(std::move(update));
    }
    num_sorted_ += unsorted_.size();
    unsorted_.clear();
  }

  void drain(Mailboxes::iterator mailbox, std::vector<Update>& out) {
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

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::vector<Update> unsorted_;  // all newer than those in mailboxes
  Mailboxes empty_;
  Mailboxes ready_;  // in the order in which they became so
  std::unordered_map<RequestId, Mailboxes::iterator> by_id_;
  std::size_t num_sorted_ = 0;
  bool stopped_ = false;
};

}  // namespace trtstack
