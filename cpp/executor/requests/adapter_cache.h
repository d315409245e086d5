// Gives requests their adapters, from two bounded caches. A worker reads and uploads them, while
// the step loop goes on.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "executor/channels/inbox.h"
#include "executor/requests/request_table.h"
#include "runtime/runner.h"
#include "support/work_queue.h"

namespace trtstack {

class AdapterCache {
 public:
  // Takes a request on, once it has its adapter.
  using Continuation = std::function<void(RequestState&)>;

  // `access` is null for a runner that takes no adapters.
  AdapterCache(PeftCacheConfig config, AdapterAccess* access, Inbox& inbox, RequestTable& requests,
               Continuation go_on);

  void add(RequestState& request);
  // Serves those that wait, as far as it can. Returns whether any request went on or failed.
  bool advance();

  PeftCacheStats stats() const { return stats_; }

 private:
  // A request that holds `placed` keeps the adapter in the pool.
  struct Entry {
    std::string task;  // empty once the task has other weights
    std::weak_ptr<const Adapter> source;
    std::string digest;
    std::size_t host_bytes = 0;
    std::size_t device_bytes = 0;  // on the rank that needs most
    std::shared_ptr<const PackedAdapter> packed;
    std::shared_ptr<const PlacedAdapter> placed;
    bool is_uploaded = false;
  };
  using Entries = std::list<Entry>;

  // Requests that want the same weights, in order of arrival.
  struct Wish {
    LoraConfig lora;
    float priority = 0;  // its requests' highest
    std::vector<RequestId> requests;
  };
  using Wishes = std::list<Wish>;

  Entries::iterator entry_for(const LoraConfig& lora);
  bool serve(Wishes::iterator wish);
  void hand_over(Entries::iterator entry, RequestState& request);
  void fail(Wishes::iterator wish, const RequestError& error);
  void work(Wishes::iterator wish, std::function<Task()> job);

  void load(Wishes::iterator wish);
  Entry read(const LoraConfig& lora, std::size_t pool_bytes) const;
  void keep(Entry entry);
  void upload(Wishes::iterator wish, Entries::iterator entry, AdapterPlace place);
  std::optional<AdapterPlace> make_room_in_pool(std::size_t bytes);
  std::optional<AdapterPlace> find_gap(std::size_t bytes, bool may_evict) const;
  void drop_from_host(Entry& entry);
  void drop_from_pool(Entry& entry);
  void forget_dropped();

  const PeftCacheConfig config_;
  AdapterAccess* access_;
  Inbox& inbox_;
  RequestTable& requests_;
  Continuation go_on_;

  Entries entries_;  // the least recently used first
  std::map<std::string, Entries::iterator> by_task_;
  std::map<AdapterPlace, Entry*> by_place_;
  Wishes wishes_;              // by priority, and then by arrival
  bool is_at_work_ = false;    // the worker serves one wish at a time
  bool is_pool_full_ = false;  // for the first wish, which later requests may then not pass
  PeftCacheStats stats_;
  WorkQueue worker_{1};  // last, so that it stops first
};

}  // namespace trtstack
