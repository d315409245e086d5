#include "kv_cache/tiers/stores/block_store.h"

#include <map>
#include <utility>

#include "kv_cache/tiers/stores/redis_store.h"

namespace trtstack {
namespace {

std::map<std::string, StoreOpener>& store_openers() {
  static std::map<std::string, StoreOpener> openers = {{"redis", open_redis_store},
                                                       {"valkey", open_redis_store}};
  return openers;
}

}  // namespace

std::unique_ptr<BlockStore> open_shared_store(const std::string& url, StoreTtl ttl) {
  // A secret that is read from a file often ends in a newline.
  const std::string trimmed = url.substr(0, url.find_last_not_of(" \t\r\n") + 1);
  std::string known;
  for (const auto& [scheme, open] : store_openers()) {
    if (url.starts_with(scheme + "://")) return open(trimmed, ttl);
    known += (known.empty() ? "" : ", ") + scheme + "://";
  }
  throw std::invalid_argument("store_url must start with one of " + known +
                              (url.starts_with("rediss://") ? " (TLS is not supported)" : ""));
}

void register_store_scheme(const std::string& scheme, StoreOpener open) {
  store_openers()[scheme] = std::move(open);
}

}  // namespace trtstack
