#include "executor/requests/adapter_cache.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "support/hasher.h"
#include "support/message.h"

namespace trtstack {
namespace {

RequestError error_of(const std::exception& error) {
  const bool is_refusal = dynamic_cast<const std::invalid_argument*>(&error) != nullptr;
  return {is_refusal ? ErrorKind::kRefused : ErrorKind::kFailed, error.what()};
}

void check_fits(std::size_t bytes, std::size_t limit, std::string_view cache) {
  if (bytes <= limit) return;
  throw std::invalid_argument(message("the adapter takes ", bytes, " bytes, but ", cache,
                                      "_cache_size of the adapters' cache is ", limit));
}

}  // namespace

AdapterCache::AdapterCache(PeftCacheConfig config, AdapterAccess* access, Inbox& inbox,
                           RequestTable& requests, Continuation go_on)
    : config_(std::move(config)),
      access_(access),
      inbox_(inbox),
      requests_(requests),
      go_on_(std::move(go_on)) {
  stats_.max_host_bytes = config_.host_cache_size;
}

void AdapterCache::add(RequestState& request) {
  if (access_ == nullptr) {
    return requests_.fail(request, {ErrorKind::kRefused, "this runner takes no adapters"},
                          KvFate::kKeep);
  }
  Wish wish{*request.spec.lora_config, request.spec.priority, {request.id}};
  // A task alone stands for the weights that it was last given, which may be waiting too.
  const auto same = std::find_if(wishes_.rbegin(), wishes_.rend(), [&](const Wish& other) {
    return other.lora.task == wish.lora.task;
  });
  if (same != wishes_.rend() && !wish.lora.weights) wish.lora.weights = same->lora.weights;
  const auto entry = entry_for(wish.lora);
  const bool may_pass = !is_pool_full_ || wish.priority > wishes_.front().priority;
  if (entry != entries_.end() && entry->is_uploaded && may_pass) return hand_over(entry, request);
  if (same != wishes_.rend() && same->lora.weights == wish.lora.weights &&
      same->priority >= wish.priority) {
    return same->requests.push_back(request.id);
  }
  const auto later = std::ranges::find_if(
      wishes_, [&](const Wish& other) { return other.priority < wish.priority; });
  wishes_.insert(later, std::move(wish));
}

bool AdapterCache::advance() {
  bool has_served = false;
  is_pool_full_ = false;
  while (!wishes_.empty() && !is_at_work_) {
    try {
      if (!serve(wishes_.begin())) break;
    } catch (const std::exception& error) {
      fail(wishes_.begin(), error_of(error));
    }
    has_served = true;
  }
  return has_served;
}

// Takes the wish one stage further. Returns whether it is over.
bool AdapterCache::serve(Wishes::iterator wish) {
  const auto is_live = [&](RequestId id) { return requests_.find(id) != nullptr; };
  const auto entry = entry_for(wish->lora);
  const bool is_wanted = std::ranges::any_of(wish->requests, is_live);
  if (!is_wanted || (entry != entries_.end() && entry->is_uploaded)) {
    for (const RequestId id : wish->requests) {
      if (RequestState* request = requests_.find(id)) hand_over(entry, *request);
    }
    wishes_.erase(wish);
    return true;
  }
  if (entry == entries_.end()) {
    load(wish);
  } else if (const auto place = make_room_in_pool(entry->device_bytes)) {
    upload(wish, entry, *place);
  } else {
    is_pool_full_ = true;
  }
  return false;
}

AdapterCache::Entries::iterator AdapterCache::entry_for(const LoraConfig& lora) {
  const auto found = by_task_.find(lora.task);
  const bool is_cached =
      found != by_task_.end() && (!lora.weights || lora.weights == found->second->source.lock());
  return is_cached ? found->second : entries_.end();
}

void AdapterCache::hand_over(Entries::iterator entry, RequestState& request) {
  entries_.splice(entries_.end(), entries_, entry);
  request.adapter = entry->placed;
  if (request.scope) request.scope = "adapter:" + entry->digest + ":" + *request.scope;
  go_on_(request);
}

void AdapterCache::fail(Wishes::iterator wish, const RequestError& error) {
  for (const RequestId id : wish->requests) {
    if (RequestState* request = requests_.find(id)) requests_.fail(*request, error, KvFate::kKeep);
  }
  wishes_.erase(wish);
}

// The job runs on the worker, and what it returns on the executor's thread.
void AdapterCache::work(Wishes::iterator wish, std::function<Task()> job) {
  worker_.post([this, wish, job = std::move(job)] {
    Task rest;
    try {
      rest = job();
    } catch (const std::exception& error) {
      rest = [this, wish, failure = error_of(error)] { fail(wish, failure); };
    }
    inbox_.post(Task([this, rest = std::move(rest)] {
      is_at_work_ = false;
      rest();
    }));
  });
  is_at_work_ = true;
}

void AdapterCache::load(Wishes::iterator wish) {
  stats_.max_device_bytes = access_->open_pool();
  work(wish, [this, lora = wish->lora, pool_bytes = stats_.max_device_bytes]() -> Task {
    return [this, entry = read(lora, pool_bytes)] { keep(entry); };
  });
}

AdapterCache::Entry AdapterCache::read(const LoraConfig& lora, std::size_t pool_bytes) const {
  if (!lora.weights && !config_.load) {
    throw std::invalid_argument(
        message("LoRA task ", lora.task, " is not in the cache: send its weights"));
  }
  Entry entry{.task = lora.task, .source = lora.weights};
  entry.packed = std::make_shared<const PackedAdapter>(
      lora.weights ? access_->pack(*lora.weights) : access_->pack(config_.load(lora.task)));
  Hasher hasher;
  for (const std::vector<std::byte>& part : *entry.packed) {
    hasher.add(part);
    entry.host_bytes += part.size();
    entry.device_bytes = std::max(entry.device_bytes, part.size());
  }
  entry.digest = to_hex(hasher.finish());
  check_fits(entry.host_bytes, config_.host_cache_size, "host");
  check_fits(entry.device_bytes, pool_bytes, "device");
  return entry;
}

void AdapterCache::keep(Entry entry) {
  ++stats_.num_loads;
  if (const auto old = by_task_.find(entry.task); old != by_task_.end()) {
    if (old->second->digest == entry.digest) {
      old->second->source = entry.source;
      return;
    }
    drop_from_host(*old->second);
    old->second->task.clear();
    by_task_.erase(old);
  }
  for (Entry& other : entries_) {
    if (stats_.host_bytes + entry.host_bytes <= config_.host_cache_size) break;
    drop_from_host(other);
  }
  forget_dropped();
  stats_.host_bytes += entry.host_bytes;
  const auto kept = entries_.insert(entries_.end(), std::move(entry));
  by_task_[kept->task] = kept;
}

// If this fails, the entry stays where it is, not uploaded, until it is dropped or tried again.
void AdapterCache::upload(Wishes::iterator wish, Entries::iterator entry, AdapterPlace place) {
  drop_from_pool(*entry);
  entry->placed = std::make_shared<const PlacedAdapter>(PlacedAdapter{place});
  by_place_[place] = &*entry;
  stats_.device_bytes += entry->device_bytes;
  work(wish, [this, entry, place, packed = entry->packed]() -> Task {
    access_->upload(*packed, place);
    return [this, entry] {
      entry->is_uploaded = true;
      ++stats_.num_uploads;
    };
  });
}

std::optional<AdapterPlace> AdapterCache::make_room_in_pool(std::size_t bytes) {
  if (!find_gap(bytes, /*may_evict=*/true)) return std::nullopt;
  std::optional<AdapterPlace> place = find_gap(bytes, /*may_evict=*/false);
  for (auto entry = entries_.begin(); !place; ++entry) {
    if (entry->placed.use_count() != 1) continue;
    drop_from_pool(*entry);
    place = find_gap(bytes, /*may_evict=*/false);
  }
  forget_dropped();
  return place;
}

// The first, so that a pool in host memory touches no more pages than it must.
std::optional<AdapterPlace> AdapterCache::find_gap(std::size_t bytes, bool may_evict) const {
  std::size_t start = 0;
  for (const auto& [place, entry] : by_place_) {
    if (may_evict && entry->placed.use_count() == 1) continue;
    const auto taken = static_cast<std::size_t>(place * kAdapterAlignment);
    if (start + bytes <= taken) break;
    start = taken + entry->device_bytes;
  }
  if (start + bytes > stats_.max_device_bytes) return std::nullopt;
  return static_cast<AdapterPlace>(start / kAdapterAlignment);
}

// Unmapping takes a while, so the worker does it.
void AdapterCache::drop_from_host(Entry& entry) {
  if (!entry.packed) return;
  stats_.host_bytes -= entry.host_bytes;
  worker_.post([dropped = std::move(entry.packed)] {});
}

void AdapterCache::drop_from_pool(Entry& entry) {
  if (!entry.placed) return;
  stats_.device_bytes -= entry.device_bytes;
  by_place_.erase(entry.placed->place);
  entry.placed.reset();
  entry.is_uploaded = false;
}

void AdapterCache::forget_dropped() {
  entries_.remove_if([this](Entry& entry) {
    if (entry.packed || entry.is_uploaded) return false;
    drop_from_pool(entry);
    if (!entry.task.empty()) by_task_.erase(entry.task);
    return true;
  });
}

}  // namespace trtstack
