// A Redis or Valkey server as a shared store.
#pragma once

#include <memory>
#include <string>

#include "kv_cache/tiers/stores/block_store.h"

namespace trtstack {

struct RedisAddress {
  std::string host;
  std::string port = "6379";
  std::string database = "0";
  std::string user;
  std::string password;
};

// scheme://[[user]:password@]host[:port][/database], with the user and password percent-encoded.
RedisAddress parse_redis_url(const std::string& url);

// Throws if the server refuses the password, the database or a fetch, but not if it is down.
std::unique_ptr<BlockStore> open_redis_store(const std::string& url, StoreTtl ttl);

}  // namespace trtstack
