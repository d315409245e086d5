// Responses on their way to callers, who may wait for one request or for any.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "executor/channels/update.h"
#include "executor/clock.h"
#include "trtstack/response.h"

namespace trtstack {

class ResponseQueue {
 public:
  // Makes ids known, or takes back ones that were never enqueued.
  void expect(std::span<const RequestId> ids);
  void withdraw(std::span<const RequestId> ids);

  // Empties `updates`, under one lock and with one notification. Sorting is left to callers.
  void deliver(std::vector<Update>& updates);
  // No more will come: waiting returns at once from now on.
  void stop();
  bool await_stop(Timeout timeout);

  std::vector<Response> await_any(Timeout timeout);
  // Throws std::invalid_argument for an id that is unknown or whose last response was taken.
  std::vector<Response> await(RequestId id, Timeout timeout);
  std::size_t num_ready(std::optional<RequestId> id);

 private:
  struct Mailbox {
    RequestId id = 0;
    std::vector<Update> updates;
  };
  using Mailboxes = std::list<Mailbox>;

  void sort_into_mailboxes();
  void drain(Mailboxes::iterator mailbox, std::vector<Update>& out);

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
